"""Compress a LiDAR sweep with RENO, a network that was trained in TorchSparse.

RENO (You et al., arXiv:2503.12382; github.com/NJUVISION/RENO, MIT licence) predicts which children
of each occupied voxel are occupied, from the coarsest level of an octree to the finest. This
rebuilds it on the native API, loads its checkpoint, writes a compressed file and decodes it again.

    python examples/lidar_codec.py ckpt.pt sweep.bin --step 64 --out sweep.reno
    python examples/lidar_codec.py ckpt.pt sweep.reno --out decoded.ply

Decoding needs bit-identical probabilities, so decode on the kind of device that encoded.
"""

import argparse
import struct
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_lattice import SparseTensor, convert, fused, io, nn, ops

WIDTH = 32
OFFSET_MM = 131072
ROOT_LIMIT = 64
MAGIC, VERSION = b"RENO", 1
# Magic, version, step in millimetres, top voxels, levels and a checksum of the voxels.
HEADER = struct.Struct("<4sBdBBI")
LENGTH = struct.Struct("<I")
# A range-coded stream starts with its magic and its table's shape, which the decoder knows.
STREAM_HEADER, STREAM_MAGIC = struct.Struct("<10sII"), b"MLXGERNG01"

Coder = Callable[[mx.array, mx.array], mx.array]
"""Given the voxels of a level and the probabilities of their next four bits, gives those bits."""


def conv() -> nn.SubmConv3d:
    return nn.SubmConv3d(WIDTH, WIDTH, kernel_size=3, bias=False)


class Residual(mlx.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv0, self.conv1 = conv(), conv()

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.relu(self.conv1(ops.relu(self.conv0(x))) + x)


def trunk() -> mlx.nn.Sequential:
    return mlx.nn.Sequential(conv(), nn.ReLU(), Residual(), Residual())


def head() -> mlx.nn.Sequential:
    return mlx.nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 16))


class Reno(mlx.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.prior_embedding = mlx.nn.Embedding(256, WIDTH)
        self.octant_embedding = mlx.nn.Embedding(8, WIDTH)
        self.pred_head_s1_emb = mlx.nn.Embedding(16, WIDTH)
        self.prior_resnet, self.target_resnet = trunk(), trunk()
        self.pred_head_s0, self.pred_head_s1 = head(), head()

    def descend(self, parents: SparseTensor, coder: Coder) -> SparseTensor:
        """From one level, whose one feature is each voxel's occupancy code, to the next finer."""
        codes = parents.feats[:, 0]
        prior = fused(self.prior_resnet)(parents.replace(feats=self.prior_embedding(codes)))
        children = ops.occupancy_expand(parents.coords, codes)
        start = prior.feats[children.parent_rows] + self.octant_embedding(children.child_indices)
        state = fused(self.target_resnet)(SparseTensor(children.coords, start))
        low = coder(children.coords, mx.softmax(self.pred_head_s0(state.feats), axis=1))
        informed = state.feats + self.pred_head_s1_emb(low)
        high = coder(children.coords, mx.softmax(self.pred_head_s1(informed), axis=1))
        # Keeping the tensor keeps its neighbour table, which the next prior trunk uses again.
        return state.replace(feats=(low + 16 * high)[:, None])


def load_network(checkpoint: Path) -> Reno:
    state = convert.read_checkpoint(checkpoint)
    # A fixed convolution that sums up the codes, which occupancy_downsample does here.
    state.pop("fog.conv.kernel", None)
    network = Reno()
    rename = {"target_embedding.target_res_embedding": "octant_embedding"}
    convert.load_checkpoint(network, state, "torchsparse", rename=rename)
    return network


def quantize(xyz: np.ndarray, step: float) -> mx.array:
    """The distinct voxels as sorted rows ``(0, x, y, z)``, rounded in float32 as in training."""
    cells = np.round((xyz.astype(np.float32) / np.float32(0.001) + OFFSET_MM) / np.float32(step))
    if not (len(cells) and np.abs(cells).max() < 2**31):
        raise ValueError(f"The scan has no points, or is too wide for a step of {step} mm.")
    return mx.array(np.unique(np.pad(cells.astype(np.int32), ((0, 0), (1, 0))), axis=0))


def sorted_rows(voxels: mx.array) -> np.ndarray:
    rows = np.asarray(voxels)
    return rows[np.lexsort(rows.T[::-1])]


def checksum(voxels: mx.array) -> int:
    return zlib.crc32(sorted_rows(voxels).astype("<i4").tobytes())


def children_of(level: SparseTensor) -> mx.array:
    return ops.occupancy_expand(level.coords, level.feats[:, 0]).coords


def encode(network: Reno, voxels: mx.array, step: float) -> tuple[bytes, float]:
    """The compressed file, and the network's ideal code length in bits."""
    levels = [ops.occupancy_downsample(voxels)]
    while levels[-1].capacity > 1 and len(levels) < 32:
        levels.append(ops.occupancy_downsample(levels[-1].coords))
    coords = levels[-1].coords
    header = HEADER.pack(MAGIC, VERSION, step, len(coords), len(levels), checksum(voxels))
    parts, bits = [header, np.asarray(coords[:, 1:]).astype("<i4").tobytes()], 0.0

    def codes_at(level: ops.SparseOccupancy, coords: mx.array) -> mx.array:
        return level.occupancy[ops.lookup_coords(level.coords, coords)]

    # The network does not predict the levels of under ROOT_LIMIT voxels: a byte for each voxel.
    while levels and levels[-1].capacity < ROOT_LIMIT:
        level = SparseTensor(coords, codes_at(levels.pop(), coords)[:, None])
        parts.append(np.asarray(level.feats).astype(np.uint8).tobytes())
        coords = children_of(level)
    halves = [(each, shift) for each in levels for shift in (4, 0)]

    def write(coords: mx.array, probabilities: mx.array) -> mx.array:
        nonlocal bits
        truth, shift = halves.pop()
        symbols = codes_at(truth, coords) >> shift & 15
        chosen = np.asarray(mx.take_along_axis(probabilities, symbols[:, None], axis=1), np.float64)
        bits += float(np.clip(-np.log2(chosen + 1e-10), 0, 50).sum())
        stream = ops.range_encode_from_prob(probabilities, symbols)[STREAM_HEADER.size :]
        parts.extend([LENGTH.pack(len(stream)), stream])
        return symbols

    for _ in levels:
        level = network.descend(level, write)
    return b"".join(parts), bits


def decode(network: Reno, data: bytes) -> tuple[mx.array, float]:
    """The voxels of a compressed file, and their step in millimetres."""
    position = 0

    def take(count: int) -> bytes:
        nonlocal position
        position += count
        if position > len(data):
            raise ValueError("The compressed file is truncated; copy it again.")
        return data[position - count : position]

    def read(_: mx.array, probabilities: mx.array) -> mx.array:
        header = STREAM_HEADER.pack(STREAM_MAGIC, *probabilities.shape)
        body = take(*LENGTH.unpack(take(LENGTH.size)))
        return ops.range_decode_from_prob(probabilities, header + body)

    magic, version, step, tops, depth, expected = HEADER.unpack(take(HEADER.size))
    if (magic, version) != (MAGIC, VERSION):
        raise ValueError(
            f"The file is {magic!r} version {version}; this reads {MAGIC!r} {VERSION}."
        )
    if not 0 < tops < ROOT_LIMIT:
        raise ValueError("The compressed file is damaged; copy it again.")
    voxels = mx.array(
        np.pad(np.frombuffer(take(12 * tops), "<i4").reshape(-1, 3), ((0, 0), (1, 0)))
    )
    while depth and len(voxels) < ROOT_LIMIT:
        codes = np.frombuffer(take(len(voxels)), np.uint8).astype(np.int32)
        level = SparseTensor(voxels, mx.array(codes)[:, None])
        voxels, depth = children_of(level), depth - 1
    for _ in range(depth):
        level = network.descend(level, read)
        voxels = children_of(level)
    if position != len(data) or checksum(voxels) != expected:
        raise ValueError("The file is damaged, or another checkpoint or kind of device wrote it.")
    return voxels, step


def compress(network: Reno, scan: Path, step: float, out: Path | None) -> None:
    xyz = io.read_points(scan).xyz
    voxels = quantize(xyz, step)
    data, bits = encode(network, voxels, step)
    if out is not None:
        out.write_bytes(data)
    decoded, _ = decode(network, data if out is None else out.read_bytes())
    if not np.array_equal(sorted_rows(decoded), np.asarray(voxels)):
        raise ValueError("The decoded voxels differ from the encoded ones.")
    print(f"step {step:g} mm: {len(xyz)} points, {voxels.shape[0]} voxels")
    print(f"  ideal: {bits:.1f} bits, {bits / len(xyz):.4f} bits per point")
    print(f"  file: {len(data)} bytes, {8 * len(data) / bits if bits else 0:.4f} times the ideal")
    print("  decoded: exactly the same voxels")


def decompress(network: Reno, file: Path, out: Path) -> None:
    voxels, step = decode(network, file.read_bytes())
    io.write_points(out, (sorted_rows(voxels)[:, 1:] * step - OFFSET_MM) * 0.001)
    print(f"wrote {voxels.shape[0]} points to {out}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="RENO's model/KITTIDetection/ckpt.pt")
    parser.add_argument("scan", type=Path, help="a point-cloud file in metres, or a .reno file")
    parser.add_argument(
        "--step", type=float, nargs="+", metavar="MM", help="voxel sizes (default: 16 64 256)"
    )
    parser.add_argument(
        "--out", type=Path, help="the compressed file, for one step (default: 64); or the points"
    )
    args = parser.parse_args(argv)
    steps = args.step or ([64] if args.out else [16, 64, 256])
    if min(steps) <= 0 or (args.out and len(steps) > 1):
        parser.error("--step takes positive sizes, and only one with --out")
    if args.scan.suffix == ".reno" and not args.out:
        parser.error("decoding needs --out, such as decoded.ply")
    try:
        network = load_network(args.checkpoint)
        if args.scan.suffix == ".reno":
            return decompress(network, args.scan, args.out)
        for step in steps:
            compress(network, args.scan, step, args.out)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"lidar_codec: {error}")


if __name__ == "__main__":
    main()
