"""The files that data sets keep beside a cloud, and that are part of it."""

from pathlib import Path

from mlx_lattice.io.formats import pointcept, s3dis


def _first_file(*candidates: Path) -> list[Path]:
    return [path for path in candidates if path.is_file()][:1]


def companions(path: Path) -> list[Path]:
    """The files, or the folder, that hold more fields of the cloud in ``path``."""
    folder, suffix = path.absolute().parent, path.suffix.lower()
    beside = folder.parent
    if path.name == pointcept.POSITIONS and (arrays := pointcept.field_files(path)):
        return arrays
    if suffix == ".bin":
        kitti = [beside / "labels" / f"{path.stem}.label"] * (folder.name == "velodyne")
        masks = [beside / name / path.name for name in ("semantic_mask", "instance_mask")]
        masks = [mask for mask in masks if folder.name == "points" and mask.is_file()]
        return _first_file(path.with_suffix(".label"), *kitti) or masks
    if suffix == ".npy":
        named = path.with_name(f"{path.stem.removesuffix('_points')}_labels.npy")
        return _first_file(named, *[beside / "labels" / path.name] * (folder.name == "points"))
    if suffix == ".txt":
        if s3dis.is_room(path):
            return [path.with_name(s3dis.ANNOTATIONS)]
        return _first_file(path.with_suffix(".labels"))
    return []


def scene_in(folder: Path) -> Path | None:
    """The cloud that this folder is, if it is a Pointcept scene or an S3DIS room."""
    if (folder / pointcept.POSITIONS).is_file():
        return folder / pointcept.POSITIONS
    if s3dis.is_annotations(folder):
        return folder
    if s3dis.is_annotations(folder / s3dis.ANNOTATIONS):
        return next(filter(s3dis.is_room, sorted(folder.glob("*.txt"))), folder / s3dis.ANNOTATIONS)
    return None


def parts_of(path: Path) -> list[Path]:
    """Every file that is read for the cloud in ``path``."""
    parts = [path, *companions(path)]
    objects = (s3dis.object_files(part) for part in parts if s3dis.is_annotations(part))
    return [*parts, *(file for files in objects for file in files)]
