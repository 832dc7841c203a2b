"""From a user's files to scenes and an untrained model, with every check made first."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice._util.progress import passing_bar
from mlx_lattice.io import PointCloud
from mlx_lattice.models import MinkUNet
from mlx_lattice.segmentation.data.features import Feature, choose_features, for_any_survey
from mlx_lattice.segmentation.data.labels import standard_class_names
from mlx_lattice.segmentation.data.likeness import ranges_of
from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.data.sources import Source, check_input, first_points, name_of
from mlx_lattice.segmentation.data.survey import choose_voxel_size
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.model_folder import load_model
from mlx_lattice.segmentation.networks import build_network, with_new_head
from mlx_lattice.segmentation.training.batches import count_classes, fit_features
from mlx_lattice.segmentation.training.settings import TrainSettings

_MAX_CLASSES = 1000
_SAMPLED_FILES = 50


def _inputs(
    sources: Sequence[Source],
    settings: TrainSettings,
    base: SegmentationModel | None,
    peek: Callable[[Source], PointCloud],
) -> tuple[tuple[Feature, ...], str]:
    """The features, unscaled unless they come from ``base``, and the length unit."""
    first = peek(sources[0])
    label_field = settings.labels.require(first, name_of(sources[0]))
    if base is None:
        spread = sources[:: -(-len(sources) // _SAMPLED_FILES)]
        features = choose_features(list(map(peek, spread)), settings.features, label_field)
        return features, first.units[0] if first.units else "metre"
    names = [feature.name for feature in base.features]
    if settings.features and settings.init:
        asked = choose_features([first], settings.features, label_field)
        if [feature.name for feature in asked] != names:
            raise ValueError(
                f"{settings.init} takes the features {' '.join(names)}; drop --features."
            )
    return base.features, base.unit


def prepare(
    files: Sequence[Source],
    val: Sequence[Source],
    settings: TrainSettings,
    *,
    resumed: SegmentationModel | None,
    progress: bool,
) -> tuple[SegmentationModel, list[Scene], list[Scene]]:
    """The model to train, the training scenes and the validation scenes."""
    base = resumed or (load_model(settings.init) if settings.init else None)
    # Most formats are read whole for each look at them.
    peek: Any = functools.lru_cache(_SAMPLED_FILES)(first_points)
    features, unit = _inputs([*files, *val], settings, base, peek)
    # A file that declares no unit is never silently taken to be in feet.
    is_unit_assumed = base is None and unit != "metre" and not settings.convert_units
    with passing_bar(enabled=progress) as bar:

        def tracked(description: str) -> Iterator[Source]:
            task = bar.add_task(description, total=len(files) + len(val), status="")
            for source in (*files, *val):
                yield source
                bar.advance(task)

        for source in tracked("Checking"):
            sample, where = peek(source), name_of(source)
            settings.labels.require(sample, where)
            settings.labels.read(sample, where)
            check_input(sample, where, features, unit, convert_units=settings.convert_units)
            if is_unit_assumed and sample.units is None:
                raise ValueError(
                    f"{name_of(files[0])} declares the length unit '{unit}', and {where} declares "
                    "none; pass --convert-units to take that file as it is."
                )
        voxel_size = settings.voxel_size or (base.voxel_size if base else None)
        voxel_size = voxel_size or choose_voxel_size(files, unit=unit)
        if base is None:
            optional = bool(settings.augmentation and settings.augmentation.drop)
            features = tuple(
                for_any_survey(f, voxel_size, unit, optional=optional) for f in features
            )
        noise = resumed.noise if resumed else _noise(settings, base)
        options: dict[str, Any] = {"unit": unit, "convert_units": settings.convert_units}
        options["noise"] = noise or ()
        scenes: list[Scene] = []
        for source in tracked("Reading"):
            # Validation sees what 'evaluate' would see.
            sees_all = noise is None and len(scenes) >= len(files)
            options.update(keep_withheld=sees_all, beside=next(iter(scenes), None))
            scenes.append(Scene(source, voxel_size, features, settings.labels, **options))
    train_scenes, val_scenes = scenes[: len(files)], scenes[len(files) :]
    if val and not count_classes(val_scenes):
        raise ValueError("No point of the validation files has a label.")
    if resumed is not None:
        return resumed, train_scenes, val_scenes
    model = _new_model(train_scenes, settings, base, unit)
    for scene in val_scenes:
        scene.features = model.features
    return model, train_scenes, val_scenes


def _new_model(
    scenes: Sequence[Scene], settings: TrainSettings, base: SegmentationModel | None, unit: str
) -> SegmentationModel:
    """A model for the scenes' classes: untrained, or with the layers and features of ``base``."""
    classes = _classes(scenes)
    features = base.features if base else fit_features(scenes)
    names = standard_class_names(scenes[0].label_field, settings.class_map)
    mx.random.seed(settings.seed)
    network: MinkUNet
    if base is None:
        network = build_network(settings.model_size, sum(f.width for f in features), len(classes))
    elif base.classes == classes:
        network, names = base.network, names | base.names
    else:
        network = with_new_head(base.network, len(classes))
    class_names = tuple({**names, **settings.class_names}.get(value, "") for value in classes)
    return SegmentationModel(
        network,
        scenes[0].voxel_size,
        features,
        classes,
        class_names if any(class_names) else None,
        unit,
        settings.labels,
        _noise(settings, base),
        ranges_of(scenes[:: -(-len(scenes) // _SAMPLED_FILES)]),
    )


def _noise(settings: TrainSettings, base: SegmentationModel | None) -> tuple[int, ...]:
    meant = {*settings.class_map, *settings.class_names, *(base.classes if base else ())}
    return tuple(value for value in settings.noise_classes if value not in meant)


def _classes(scenes: Sequence[Scene]) -> tuple[int, ...]:
    classes = tuple(count_classes(scenes))
    if not 2 <= len(classes) <= _MAX_CLASSES:
        found = f"only class {classes[0]}" if len(classes) == 1 else f"{len(classes)} classes"
        raise ValueError(
            f"The training files have {found}; training needs 2 to {_MAX_CLASSES} classes. "
            "Check --label-field, --ignore-label and --class-map."
        )
    return classes
