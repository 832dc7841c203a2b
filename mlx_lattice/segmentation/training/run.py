"""The state of a training run, and how one step or one validation changes it."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from mlx_lattice.nn import BatchNorm, SyncBatchNorm
from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.distributed import Group, gather, rank_and_size, shard
from mlx_lattice.segmentation.inference.prediction import predict_scene
from mlx_lattice.segmentation.model import SegmentationModel, flat_weights
from mlx_lattice.segmentation.model_folder import model_config, model_from_config
from mlx_lattice.segmentation.scores import ConfusionMatrix, summed
from mlx_lattice.segmentation.training.batches import (
    Batch,
    CropSampler,
    class_weights,
    count_classes,
)
from mlx_lattice.segmentation.training.checkpoint import Checkpoint
from mlx_lattice.segmentation.training.settings import TrainSettings
from mlx_lattice.segmentation.training.step import LossScale, loss_and_gradients

_PASSES, _MIN_STEPS, _MAX_STEPS = 40, 300, 100_000
# Less data than this needs more passes, to be seen in enough of the disturbances of its sites.
_AMPLE_VOXELS = 1_750_000
_VALIDATIONS = 10
_WARM_UP = 0.1
_NORM_WINDOWS, _LEAST_MOMENTUM = 6, 0.01
_MAX_GRADIENT_NORM = 2.0
# Longer runs log every n-th step, since each checkpoint carries the whole log.
_MAX_RECORDS = 2000


class Run:
    """A model in training. Every process of a group holds the same one."""

    def __init__(
        self,
        model: SegmentationModel,
        scenes: Sequence[Scene],
        val_scenes: Sequence[Scene],
        settings: TrainSettings,
        group: Group,
    ) -> None:
        self.settings, self.val_scenes, self.group = settings, val_scenes, group
        processes = rank_and_size(group)[1]
        self.identity = {
            "settings": settings.to_dict(),
            "model": model_config(model),
            "data": [[scene.checksum for scene in part] for part in (scenes, val_scenes)],
            "processes": processes,
        }
        if processes > 1:
            SyncBatchNorm.convert(model.network, group)
        self.model = model
        model.network.train()
        self.sampler = CropSampler(
            scenes,
            model.classes,
            batch_size=settings.batch_size,
            crop_voxels=settings.crop_voxels,
            augmentation=settings.augmentation,
            seed=settings.seed,
            group=group,
        )
        counts = count_classes(scenes)
        self.weights = class_weights([counts[c] for c in model.classes], settings.class_weighting)
        per_step = settings.batch_size * settings.crop_voxels * processes
        voxels = sum(scene.voxels for scene in scenes)
        wanted = _PASSES * voxels // per_step
        self._has_sites = any(feature.cell for feature in model.features)
        if self._has_sites:
            wanted = max(wanted, int(_PASSES * math.sqrt(voxels * _AMPLE_VOXELS)) // per_step)
        self.steps = settings.steps or min(max(wanted, _MIN_STEPS), _MAX_STEPS)
        self.optimizer = optim.AdamW(
            0.0, betas=[0.9, 0.99], weight_decay=settings.weight_decay, bias_correction=True
        )
        self.optimizer.init(model.network.trainable_parameters())
        self.loss_scale = LossScale() if settings.dtype == "float16" else None
        self.step = 0
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Any] | None = None
        self.best_weights: dict[str, mx.array] = {}

    def checkpoint(self) -> Checkpoint:
        """All that is needed to go on from this step."""
        arrays = {
            "weights": flat_weights(self.model.network),
            "optimizer": dict(tree_flatten(self.optimizer.state)),
            "best": self.best_weights,
        }
        state = {"step": self.step, "history": self.history, "best": self.best}
        loss_scale = self.loss_scale and asdict(self.loss_scale)
        return Checkpoint(arrays, {**self.identity, **state, "loss_scale": loss_scale})

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to the step at which ``checkpoint`` was taken."""
        arrays, state = checkpoint.arrays, checkpoint.state
        self.model.network.load_weights(list(arrays["weights"].items()))
        stored = arrays["optimizer"]
        self.optimizer.state = tree_map_with_path(lambda key, _: stored[key], self.optimizer.state)
        self.step, self.history, self.best = state["step"], state["history"], state["best"]
        self.best_weights = arrays.get("best", {})
        self.loss_scale = state["loss_scale"] and LossScale(**state["loss_scale"])

    def kept_model(self) -> SegmentationModel:
        """A copy with the best weights so far, or without validation files the latest."""
        model = model_from_config(self.identity["model"])
        weights = self.best_weights or flat_weights(self.model.network)
        model.network.load_weights(list(weights.items()))
        model.network.eval()
        return model

    def advance(self, batch: Batch) -> dict[str, Any]:
        """Take the next step, validate if that is due, and return the step's record."""
        record = self._update(batch)
        self.step += 1
        every = self.settings.val_every or -(-self.steps // _VALIDATIONS)
        is_due = self.step % every == 0 or self.step == self.steps
        if is_due and self.val_scenes:
            record |= self._validate()
        if is_due or self.step % -(-self.steps // _MAX_RECORDS) == 0:
            self.history.append(record)
        return record

    def _update(self, batch: Batch) -> dict[str, Any]:
        network, step = self.model.network, self.step + 1
        if self._has_sites:
            # Sites differ widely and each serves several steps, so the norms must average longer.
            for norm in (module for module in network.modules() if isinstance(module, BatchNorm)):
                norm.momentum = min(max(_NORM_WINDOWS / step, _LEAST_MOMENTUM), norm.momentum)
        result = loss_and_gradients(
            network,
            batch,
            weights=self.weights,
            dtype=getattr(mx, self.settings.dtype),
            loss_scale=self.loss_scale.value if self.loss_scale else 1.0,
            group=self.group,
        )
        if not math.isfinite(result.loss if self.loss_scale else result.loss + result.norm):
            raise ValueError(
                f"Training diverged at step {step}; lower --learning-rate, or use --dtype float32."
            )
        warm_up = min(step / (_WARM_UP * self.steps), 1)
        decay = (1 + math.cos(math.pi * self.step / self.steps)) / 2
        rate = self.settings.learning_rate * warm_up * decay
        if self.loss_scale is None or self.loss_scale.update(result.norm):
            gradients = result.gradients
            if result.norm > _MAX_GRADIENT_NORM:
                gradients = tree_map(lambda g: g * (_MAX_GRADIENT_NORM / result.norm), gradients)
            self.optimizer.learning_rate = rate
            self.optimizer.update(network, gradients)
            mx.eval(network.parameters(), self.optimizer.state)
        record = {
            "step": step,
            "loss": result.loss,
            "train_accuracy": result.accuracy,
            "learning_rate": rate,
        }
        return record | ({"loss_scale": self.loss_scale.value} if self.loss_scale else {})

    def _validate(self) -> dict[str, float]:
        own = ConfusionMatrix()
        for scene in shard(self.val_scenes, self.group):
            own.counts += predict_scene(self.model, scene)[1].counts
        scores = summed(gather(own.summary(), self.group))
        if not scores.counts:
            raise ValueError("No point of the validation files has a label.")
        if self.best is None or scores.miou >= self.best["miou"]:
            self.best = {"step": self.step, **scores.summary()}
            self.best_weights = tree_map(mx.array, flat_weights(self.model.network))
        return {"val_accuracy": scores.accuracy, "val_miou": scores.miou}
