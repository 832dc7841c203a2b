"""The units of a cloud, wherever its file tells them."""

import struct

import laspy
import numpy as np
import pyproj
import pytest

from mlx_lattice import io
from tests.io.samples import FEET, make_las

METRE, FOOT, US_FOOT = "metre", "foot", "US survey foot"


def wkt(code, version="WKT2_2019"):
    return pyproj.CRS(code).to_wkt(version)


def bound(code):
    system = pyproj.CRS(code)
    shift = pyproj.crs.coordinate_operation.ToWGS84Transformation(system.geodetic_crs, 1, 2, 3)
    return pyproj.crs.BoundCRS(system, "EPSG:4326", shift).to_wkt()


def units(tmp_path, text=None, keys=None, doubles=(), citations=b""):
    rows = [(k, *(v if isinstance(v, tuple) else (0, 1, v))) for k, v in (keys or {}).items()]
    data = {
        2112: text and text.encode() + b"\0",
        34735: rows and np.array([(1, 1, 0, len(rows)), *rows], "<u2").tobytes(),
        34736: struct.pack(f"<{len(doubles)}d", *doubles),
        34737: citations,
    }
    vlrs = [laspy.VLR("LASF_Projection", number, "", v) for number, v in data.items() if v]
    return io.read_points(make_las(tmp_path / "a.las", vlrs=vlrs)).units


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (bound(25832), (METRE, METRE)),
        (bound(2263), (US_FOOT, US_FOOT)),
        (bound(4258), ("degree", "degree")),
        (wkt(4979), ("degree", METRE)),
        (wkt(4807), ("degree", "degree")),
        (wkt(4978), (METRE, METRE)),
        *(
            (wkt("EPSG:26910+6360", v), (METRE, US_FOOT))
            for v in ("WKT2_2019", "WKT1_GDAL", "WKT1_ESRI")
        ),
        (wkt("EPSG:4326+8228"), ("degree", FOOT)),
        (pyproj.CRS(2992).to_3d().to_wkt(), (FOOT, METRE)),
        (wkt(6360), (METRE, US_FOOT)),
        ('LOCAL_CS["site",UNIT["Millimeter",0.001]]', ("millimetre", "millimetre")),
        (FEET, (FOOT, FOOT)),
        ("''", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_units_of_wkt(tmp_path, text, expected):
    assert units(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({3076: 9003, 4099: 9001}, (US_FOOT, METRE)),
        ({3072: 2263}, (US_FOOT, US_FOOT)),
        ({3072: 2992, 4096: 5703}, (FOOT, METRE)),
        ({3072: 26910, 4096: 6360}, (METRE, US_FOOT)),
        ({3072: 26910, 4096: 5703, 4099: 9002}, (METRE, FOOT)),
        ({3072: 2992, 4096: 5105}, (FOOT, FOOT)),
        ({3072: 26910, 3076: 9002}, (FOOT, FOOT)),
        ({2048: 4269, 3072: 26910}, (METRE, METRE)),
        ({2048: 4979}, ("degree", METRE)),
        ({1024: 2, 3076: 9001}, ("degree", "degree")),
        ({3072: 4326}, ("degree", "degree")),
        ({3076: 32767, 3077: (34736, 1, 0)}, (FOOT, FOOT)),
        ({3072: 32767, 3073: (34737, 12, 0)}, (FOOT, FOOT)),
        ({3072: 26910, 4097: (34737, 12, 0)}, (METRE, FOOT)),
        ({1024: 1, 2048: 4269, 3072: 32767, 3073: (34737, 6, 0)}, None),
    ],
)
def test_units_of_geotiff_keys(tmp_path, keys, expected):
    assert units(tmp_path, None, keys, [0.3048], b"Oregon (ft)|") == expected


@pytest.mark.parametrize("keys", [{4099: 9003}, {4096: 6360}, {3076: 9002, 4099: 9003}])
def test_a_vertical_unit_in_the_keys_completes_a_wkt_and_yields_to_it(tmp_path, keys):
    assert units(tmp_path, wkt(26910), keys) == (METRE, US_FOOT)
    assert units(tmp_path, wkt("EPSG:26910+5703"), keys) == (METRE, METRE)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("X (ft),Y (ft),Z (ft)", (FOOT, FOOT)),
        ("X (US ft) Y (US ft) Z [m, NAP]", (US_FOOT, METRE)),
        ("Easting(ftUS),Northing(ftUS),Elevation", (US_FOOT, US_FOOT)),
        ("x_mm y_mm z_mm", ("millimetre", "millimetre")),
        ("X in feet;Y in feet;Z in feet", (FOOT, FOOT)),
        ('"X\n(in)","Y\n(in)","Z\n(in)"', ("inch", "inch")),
        ("x,y,z (NAVD88 feet)", (METRE, FOOT)),
        ("x (°),y (°),z (m)", ("degree", METRE)),
        ("x (miles),y (miles),z (ft)", ("mile", FOOT)),
        ("x,y,z\nft,ft,m", (FOOT, METRE)),
        ("# Units: US survey feet\nx,y,z", (US_FOOT, US_FOOT)),
        ("# x y z in cm", ("centimetre", "centimetre")),
        ("Site at the foot of the hill\nx (UTM),y (UTM),z (NAP)", None),
    ],
)
@pytest.mark.parametrize("out", ["b.csv", "b.xyz", "b.laz"])
def test_units_in_a_table_are_read_and_kept_in_its_copy(tmp_path, header, expected, out):
    separator = next((s for s in ";," if s in header and "NAP]" not in header), " ")
    source = tmp_path / "a.csv"
    source.write_text(f"{header}\n{separator.join('123')}\n", encoding="utf-8")
    cloud = io.read_points(source)
    assert (cloud.xyz.tolist(), cloud.units) == ([[1, 2, 3]], expected)
    io.write_predictions(source, tmp_path / out, [1])
    # Degrees mean nothing without a datum, so another format is not told of them.
    is_told = out == "b.csv" or "°" not in header
    assert io.read_points(tmp_path / out).units == (expected if is_told else None)


def test_axes_in_two_units_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("x (m),y (ft),z\n1,2,3\n")
    with pytest.raises(ValueError, match="give both one unit"):
        io.read_points(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", [".csv", ".xyz", ".ply", ".las", ".npy"])
@pytest.mark.parametrize(
    ("corner", "size", "is_degrees"),
    [
        ((4.9, 52.3, 0), (0.001, 0.001, 20), True),
        ((-122.3, 47.6, 0), (0.2, 0.1, 300), True),
        ((35.7, 139.7, 3), (0.001, 0.001, 0), True),
        ((4.9, 52.3, 0), (0.3, 0.3, 30), False),  # A tree.
        ((-0.1, 0, 0), (0.2, 0.2, 0.2), False),
        ((4.9, 52.3, 0), (30, 30, 10), False),
    ],
)
def test_longitudes_and_latitudes_named_x_and_y(tmp_path, suffix, corner, size, is_degrees):
    path = tmp_path / f"a{suffix}"
    io.write_points(path, np.random.default_rng(0).random((50, 3)) * size + corner)
    expected = ("degree", METRE) if is_degrees else None
    assert io.read_points(path).units == next(io.iter_points(path, 1)).units == expected
    if suffix in (".csv", ".npy"):
        assert io.read_points(path, columns="x (m),y (m),z").units == (METRE, METRE)


@pytest.mark.parametrize(
    ("corner", "size", "places", "is_degrees"),
    [
        ((4.9, 52.3, 0), (0.05, 0.05, 5), (7, 7, 2), True),
        ((8, 45, 400), (3, 3, 3000), (6, 6, 1), True),
        ((4.9, 52.3, 0), (0.002, 0.002, 5), (4, 4, 1), True),
        ((4.9, 52.3, 0), (0.002, 0.002, 5), (4, 4, 4), True),
        ((-122.3, 47.6, 0), (0.1, 0.1, 10), (7, 7, 7), True),
        ((12, 30, 0), (0.5, 0.5, 25), (3, 3, 3), False),  # A tree.
    ],
)
def test_decimal_places_tell_degrees_from_lengths(tmp_path, corner, size, places, is_degrees):
    xyz = np.random.default_rng(0).random((50, 3)) * size + corner
    np.savetxt(path := tmp_path / "a.xyz", xyz, [f"%.{count}f" for count in places])
    expected = ("degree", METRE) if is_degrees else None
    assert io.read_points(path).units == next(io.iter_points(path, 1)).units == expected


def test_an_axis_that_is_called_a_longitude_is_in_degrees(tmp_path):
    (tmp_path / "a.csv").write_text("X (longitude),Y (latitude),Z (m)\n4.9,52.3,1\n")
    assert io.read_points(tmp_path / "a.csv").units == ("degree", METRE)
