"""LAS files as their writers leave them, built byte by byte from the specification."""

import struct
import subprocess
import sys

import laspy
import lazrs
import numpy as np
import pytest

from mlx_lattice import io
from mlx_lattice.io.predictions import written_files
from tests.io.samples import FEET, make_las

SIZES = {0: 20, 1: 28, 4: 57, 6: 30, 9: 59}
COUNT = 6
LABELS = np.arange(COUNT) + 1


def record(user, number, data, description=b"", late=False):
    size = "Q" if late else "H"
    return struct.pack(f"<2x16sH{size}32s", user, number, len(data), description) + data


def field(name, kind, options=0, no_data=0, low=0, high=0, scale=0.0, offset=0.0):
    wide = "d" if kind > 8 else "q"
    numbers = (no_data, low, high, scale, offset)
    layout = f"<2xBB32s4x{wide}16x{wide}16x{wide}16xd16xd16x32s"
    return struct.pack(layout, kind, options, name, *numbers, name)


def extra_bytes(*fields):
    return record(b"LASF_Spec", 4, b"".join(fields))


def build(path, minor=2, form=0, records=(), extra=None, late=(), padding=b"", tail=b"", **patches):
    """Six points at (i, 2i, 3i). ``patches`` gives bytes of the header as ``at_PLACE``."""
    points = np.zeros((COUNT, SIZES[form]), np.uint8)
    points[:, :12] = (np.arange(COUNT)[:, None] * [100, 200, 300]).astype("<i4").view(np.uint8)
    points[:, 12] = 9
    if extra is not None:
        points = np.hstack([points, np.frombuffer(extra.tobytes(), np.uint8).reshape(COUNT, -1)])
    head = bytearray({3: 235, 4: 375}.get(minor, 227))
    start = len(head) + len(b"".join(records)) + len(padding)
    head[:4], head[24:26] = b"LASF", bytes([1, minor])
    sizes = (len(head), start, len(records), form, points.shape[1], COUNT * (form < 6))
    struct.pack_into("<HIIBHI", head, 94, *sizes)
    struct.pack_into("<12d", head, 131, 0.01, 0.01, 0.01, 0, 0, 0, 5, 0, 10, 0, 15, 0)
    if minor >= 3 and form in (4, 9):
        struct.pack_into("<Q", head, 227, start + points.size + len(b"".join(late[:-1])))
    if minor == 4:
        struct.pack_into("<QIQ", head, 235, (start + points.size) * bool(late), len(late), COUNT)
    for place, data in patches.items():
        head[int(place[3:]) : int(place[3:]) + len(data)] = data
    path.write_bytes(b"".join([head, *records, padding, points.tobytes(), *late, tail]))
    return path


def label(source, out, field=None):
    io.check_predictions(source, out, LABELS.tolist(), field=field)
    io.write_predictions(source, out, LABELS, field=field)
    copy = io.read_points(out)
    np.testing.assert_array_equal(copy.xyz, np.arange(COUNT)[:, None] * [1, 2, 3])
    np.testing.assert_array_equal(copy.fields[field or "classification"], LABELS)
    return copy


@pytest.fixture(params=["b.las", "b.laz"])
def out(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize("minor", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("name", [None, "klasse_ä"])
def test_a_copy_keeps_every_byte_of_the_header_and_its_records(tmp_path, out, minor, name):
    records = [
        record(b"Soci\xe9t\xe9 16 bytes", 7, b"\xff\xfe", "®".encode() * 16),
        record(b"LASF_Spec", 0, b"\x02for\xeat-dense\0\0\0\0"),
        record(b"LASF_Projection", 34737, b"R\xe9seau|\0"),
        record(b"LASF_Projection", 2112, b'LOCAL_CS["R\xe9seau",UNIT["metre",1]]\0\0\0'),
    ]
    texts = {"at_26": b"Scanner\xae\0after", "at_58": "Terra® Scan".encode(), "at_90": b"\xff" * 4}
    source = build(tmp_path / "a.las", minor, 1, records, padding=b"\xdd\xcc", **texts)
    assert label(source, out, name).units == ("metre", "metre")
    io.write_points(rewritten := out.with_stem("c"), io.read_points(source))
    for data in (out.read_bytes(), rewritten.read_bytes()):
        assert data[:94] == source.read_bytes()[:94]
        assert b"".join(records) in data
        assert data[: struct.unpack_from("<I", data, 96)[0]].endswith(b"\xdd\xcc")


@pytest.mark.parametrize("claimed", [0, 4])
@pytest.mark.parametrize(("minor", "form", "place"), [(2, 1, 107), (4, 6, 247)])
def test_points_that_the_header_does_not_count_are_read(tmp_path, out, minor, form, place, claimed):
    late = [record(b"notes", 1, b"x" * 90, late=True)] * (minor == 4)
    count = {f"at_{place}": struct.pack("<I", claimed)}
    label(build(tmp_path / "a.las", minor, form, late=late, **count), out)
    assert len(laspy.read(out)) == COUNT


def test_las_1_4_with_only_the_old_count(tmp_path, out):
    label(build(tmp_path / "a.las", 4, 1, tail=bytes(7), at_247=bytes(8)), out)


@pytest.mark.parametrize("tail", [bytes(40), b"Made with Scan Office 2" * 20, b"\x01" * 7])
def test_bytes_after_the_points_are_no_points(tmp_path, tail):
    assert len(io.read_points(build(tmp_path / "a.las", tail=tail))) == COUNT


@pytest.mark.parametrize(("form", "place"), [(3, 107), (7, 247)])
@pytest.mark.parametrize(
    ("count", "claimed"), [(60, 0), (60, 1), (60, 59), (50_020, 0), (50_020, 40), (50_020, 50_010)]
)
def test_compressed_points_that_the_header_does_not_count(tmp_path, form, place, count, claimed):
    path = make_las(tmp_path / "a.laz", count, form)
    expected, data = laspy.read(path).xyz, bytearray(path.read_bytes())
    struct.pack_into("<I", data, place, claimed)
    path.write_bytes(data)
    np.testing.assert_array_equal(io.read_points(path).xyz, expected)


def test_laz_without_chunks_as_laszip_1_wrote_it(tmp_path, out):
    plain = build(tmp_path / "a.las").read_bytes()
    vlr = lazrs.LazVlr.new_for_compression(0, 0)
    packed = lazrs.compress_points(vlr, plain[227:], False)
    stream = packed[8 : struct.unpack_from("<Q", packed)[0]]
    settings = b"\x01\0" + vlr.record_data()[2:12] + bytes(4) + vlr.record_data()[16:]
    source = build(
        tmp_path / "a.laz", records=[record(b"laszip encoded", 22204, settings)], at_104=b"\x80"
    )
    source.write_bytes(source.read_bytes()[: -COUNT * 20] + stream)
    label(source, out)
    source.write_bytes(source.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        io.read_points(source)


@pytest.mark.parametrize("name", [None, "prediction"])
def test_no_data_is_nan_and_keeps_its_declaration(tmp_path, out, name):
    described = [
        field(b"height", 4, 1 | 2 | 4 | 8, -32768, -500, 500, 0.01),
        field(b"tree", 5, 1, 2**32 - 1),
        field(b"width", 9, 1, -9999.9),
        field(b"whole", 1, 1, 255),
    ]
    extra = np.zeros(COUNT, "<i2, <u4, <f4, u1")
    extra[:] = (150, 7, 1.5, 3)
    extra[1] = (-32768, 2**32 - 1, -9999.9, 3)
    source = build(tmp_path / "a.las", records=[extra_bytes(*described)], extra=extra)
    io.write_points(tmp_path / "c.las", io.read_points(source))
    for cloud in (
        io.read_points(source),
        label(source, out, name),
        io.read_points(tmp_path / "c.las"),
    ):
        for key, value in (("height", 1.5), ("tree", 7), ("width", 1.5)):
            np.testing.assert_array_equal(cloud.fields[key][:3], [value, np.nan, value])
        assert cloud.fields["whole"].dtype == np.uint8
    assert b"".join(described) in out.read_bytes()
    assert (tmp_path / "c.las").read_bytes().endswith(extra[-1:].tobytes())


def test_a_stated_range_is_true_of_the_copy(tmp_path, out):
    described = field(b"kind", 3, 1 | 2 | 4, 0, 100, 200), field(b"false", 4, 1 | 2 | 4, -9, 0, 0)
    extra = np.array([(100 + i, -9 if i == 0 else i) for i in range(COUNT)], "<u2, <i2")
    label(build(tmp_path / "a.las", records=[extra_bytes(*described)], extra=extra), out, "kind")
    ranges = laspy.read(out).vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert [(s.min[0], s.max[0]) for s in ranges] == [(1, 6), (1, 5)]
    with pytest.raises(ValueError, match="cannot hold class 0"):
        io.check_predictions(tmp_path / "a.las", out, [0, 1], field="kind")


@pytest.mark.parametrize("name", [None, "prediction"])
@pytest.mark.parametrize("repeats", [False, True])
def test_fields_in_a_second_record_keep_their_names(tmp_path, out, name, repeats):
    first, second = field(b"Deviation", 3), field(b"confidence", 1)
    records = [extra_bytes(first), extra_bytes(*[first] * repeats, second)]
    extra = np.array([(i, 50 + i, 99) for i in range(COUNT)], "<u2, u1, u1")
    copy = label(build(tmp_path / "a.las", records=records, extra=extra), out, name)
    assert copy.fields["ExtraBytes"].tolist() == [99] * COUNT
    np.testing.assert_array_equal(laspy.read(out)["confidence"], extra["f1"])


@pytest.mark.parametrize("name", [None, "prediction"])
def test_extra_fields_may_have_any_name(tmp_path, out, name):
    names = [b"intensity", b"x", b"X", b"", b"twice", b"twice", b"H\xf6he", b"classification"]
    extra = np.tile(np.arange(20, 28, dtype="u1"), (COUNT, 1))
    source = build(
        tmp_path / "a.las", records=[extra_bytes(*(field(n, 1) for n in names))], extra=extra
    )
    ours = [
        "extra_intensity",
        "extra_x",
        "X",
        "extra",
        "twice",
        "twice_2",
        "H\udcf6he",
        "extra_classification",
    ]
    io.write_points(tmp_path / "c.las", io.read_points(source))
    for cloud in (label(source, out, name), io.read_points(tmp_path / "c.las")):
        assert [cloud.fields[key][0] for key in ("intensity", *ours)] == [9, *range(20, 28)]


def test_a_changed_extra_field_is_stored_whole(tmp_path):
    described = extra_bytes(field(b"Ring", 1), field(b"h", 4, 8, scale=0.1))
    source = build(tmp_path / "a.las", records=[described], extra=np.ones(COUNT, "u1, <i2"))
    fields = {"ring": np.arange(COUNT) + 254, "h": np.full(COUNT, 0.123)}
    io.write_points(tmp_path / "b.las", io.read_points(source), fields)
    again = io.read_points(tmp_path / "b.las")
    for name, values in fields.items():
        np.testing.assert_array_equal(again.fields[name], values)


@pytest.mark.parametrize("name", [None, "prediction"])
@pytest.mark.parametrize(("minor", "size"), [(3, 100), (4, 100), (4, 2 << 20)])
def test_a_copy_points_to_its_waveforms(tmp_path, out, minor, size, name):
    waves = record(b"LASF_Spec", 65535, np.random.default_rng(0).bytes(size), late=True)
    late = [
        record(b"copc", 1000, bytes(32), late=True),
        record(b"mine", 1, b"abc", late=True),
        waves,
    ]
    parts = {"tail": waves, "form": 4} if minor == 3 else {"late": late, "form": 9}
    source = build(tmp_path / "a.las", minor, at_6=b"\x02", **parts)
    label(source, out, name)
    io.write_points(tmp_path / "c.las", io.read_points(source))
    for data in (out.read_bytes(), (tmp_path / "c.las").read_bytes()):
        assert data[struct.unpack_from("<Q", data, 227)[0] :] == waves
        assert b"copc" not in data[:-size]
    assert minor == 3 or [r.user_id for r in laspy.read(out).evlrs] == ["mine", "LASF_Spec"]


def test_a_copy_gets_the_file_of_waveforms_beside_it(tmp_path, out):
    source = build(tmp_path / "a.las", 3, 4, at_6=b"\x04", at_227=bytes(8))
    (tmp_path / "a.wdp").write_bytes(b"waves")
    label(source, out)
    assert written_files(source, out) == [out, tmp_path / "b.wdp"]
    assert (tmp_path / "b.wdp").read_bytes() == b"waves"
    label(source, tmp_path / "a.laz")
    assert (tmp_path / "a.wdp").read_bytes() == b"waves"


@pytest.mark.parametrize("form", range(11))
def test_compression_keeps_every_bit_of_every_point_format(tmp_path, form):
    header = laspy.LasHeader(version="1.4", point_format=form)
    points = laspy.ScaleAwarePointRecord.zeros(200, header=header)
    points.array.view(np.uint8)[:] = np.random.default_rng(form).integers(
        0, 64, points.array.nbytes
    )
    laspy.LasData(header, points).write(tmp_path / "a.las")
    if form >= 9:
        with pytest.raises(ValueError, match="several scanner channels"):
            io.check_predictions(tmp_path / "a.las", tmp_path / "b.laz", [1])
        with pytest.raises(ValueError, match="several scanner channels"):
            io.write_points(tmp_path / "b.laz", io.read_points(tmp_path / "a.las"))
        points.scanner_channel[:] = 2
        laspy.LasData(header, points).write(tmp_path / "a.las")
    io.write_predictions(tmp_path / "a.las", tmp_path / "b.laz", np.array(points.classification))
    copy = laspy.read(tmp_path / "b.laz")
    assert copy.points.array.tobytes() == points.array.tobytes()
    np.testing.assert_array_equal(
        [copy.header.mins, copy.header.maxs], [copy.xyz.min(0), copy.xyz.max(0)]
    )
    counts = np.bincount(copy.return_number, minlength=16)[1:]
    np.testing.assert_array_equal(copy.header.number_of_points_by_return, counts)


FORKING = """
import os, signal, sys
import laspy, numpy as np
from mlx_lattice import io

def ours(name):
    io.write_points(name, np.random.default_rng(0).random((120_000, 3)))
    io.write_predictions(name, "copy_" + name, np.ones(len(io.read_points(name)), int))

def theirs(name):
    laspy.read("parent.laz").write(name)

def in_child(work):
    if not os.fork():
        signal.alarm(100)
        work("child.laz")
        os._exit(0)
    assert os.wait()[1] == 0, work

ours("parent.laz")
in_child(ours)
in_child(theirs)
theirs("other.laz")
in_child(ours)
"""


def test_a_forked_worker_reads_and_writes_laz(tmp_path):
    subprocess.run([sys.executable, "-c", FORKING], cwd=tmp_path, check=True)


def test_the_wkt_of_liblas(tmp_path):
    source = build(tmp_path / "a.las", records=[record(b"liblas", 2112, FEET.encode())])
    assert io.read_points(source).units == ("foot", "foot")


@pytest.mark.parametrize(("legacy", "new"), [(COUNT, 4), (COUNT, 2**40), (4, COUNT), (99, COUNT)])
def test_las_1_4_whose_two_counts_differ(tmp_path, out, legacy, new):
    counts = {"at_107": struct.pack("<I", legacy), "at_247": struct.pack("<Q", new)}
    label(build(tmp_path / "a.las", 4, 1, tail=bytes(7), **counts), out)
    data = bytearray(out.read_bytes())
    data[107:111], data[247:255] = counts.values()
    out.write_bytes(data)
    assert len(io.read_points(out)) == COUNT


@pytest.mark.parametrize(
    ("form", "bit", "unit"), [(1, 0, "US survey foot"), (1, 16, "metre"), (6, 0, "metre")]
)
def test_the_wkt_bit_says_which_system_counts(tmp_path, form, bit, unit):
    records = [
        record(b"LASF_Projection", 2112, b'LOCAL_CS["site",UNIT["metre",1]]\0'),
        record(b"LASF_Projection", 34735, struct.pack("<8H", 1, 1, 0, 1, 3072, 0, 1, 2263)),
    ]
    source = build(tmp_path / "a.las", 4, form, records, at_6=bytes([bit]))
    assert io.read_points(source).units == (unit, unit)


def test_a_record_of_more_extra_bytes_than_there_are_names_none(tmp_path, out):
    extra = np.full(COUNT, 1.5, "<f4")
    described = extra_bytes(field(b"removed", 3), field(b"height", 9))
    copy = label(build(tmp_path / "a.las", records=[described], extra=extra), out)
    assert "removed" not in copy.fields
    assert copy.fields["ExtraBytes"].tobytes() == extra.tobytes()
    records = [extra_bytes(field(b"height", 9)), extra_bytes(field(b"removed", 3))]
    source = build(tmp_path / "a.las", records=records, extra=extra)
    assert io.read_points(source).fields["height"].tolist() == [1.5] * COUNT


def test_points_without_returns_are_written_as_single_returns(out):
    io.write_points(out, np.eye(3))
    written = laspy.read(out)
    assert list(written.return_number) == list(written.number_of_returns) == [1, 1, 1]
    assert written.header.number_of_points_by_return[0] == 3
    io.write_points(out, np.eye(3), {"return_number": [0, 1, 2], "number_of_returns": [0, 2, 2]})
    assert list(laspy.read(out).return_number) == [0, 1, 2]
