"""Third-party files, against the figures that each format's own library gives."""

import json

import numpy as np
import pytest

from mlx_lattice import io


@pytest.fixture(scope="module")
def files(shared):
    expected = json.loads((shared / "data/expected.json").read_text())["files"]
    return {shared / "data" / name: facts for name, facts in expected.items()}


def class_counts(values):
    return {str(k): n for k, n in zip(*np.unique(values, return_counts=True), strict=True)}


def test_every_file_reads_as_expected(files):
    for path, facts in files.items():
        if "finite" not in facts:
            assert class_counts(io.read_labels(path)) == facts["class_counts"]
            continue
        cloud = io.read_points(path)
        assert (len(cloud), cloud.dropped) == (facts["finite"], facts["points"] - facts["finite"])
        assert cloud.xyz.dtype == np.float64
        found = [cloud.xyz.min(0), cloud.xyz.max(0), cloud.xyz[0]]
        wanted = [facts["min"], facts["max"], facts["first_finite"]]
        np.testing.assert_allclose(found, wanted, rtol=1e-15, err_msg=path.name)
        has_colour = bool({"red", "Red", "rgb", "rgba"} & set(facts["fields"]))
        assert ("rgb" in cloud.fields) == has_colour, path.name
        if "first_rgb" in facts:
            assert cloud.fields["rgb"][0].tolist() == facts["first_rgb"], path.name
        if "class_counts" in facts:
            assert class_counts(cloud.fields[cloud.label_field]) == facts["class_counts"]


def test_one_survey_has_the_same_fields_as_las_and_as_pcd(shared):
    las = io.read_points(shared / "data/formats/las12_format3.laz")
    pcd = io.read_points(shared / "data/formats/pcd_binary_double_pdal.pcd")
    for name in ("rgb", "intensity", "classification", "number_of_returns"):
        np.testing.assert_array_equal(las.fields[name], pcd.fields[name])


def test_units_come_from_the_header(shared):
    assert io.read_points(shared / "data/formats/las14_evlr.laz").units == ("US survey foot",) * 2
    assert io.read_points(shared / "data/formats/las12_format3.las").units is None


def test_small_files_survive_rewriting_and_labelling(files, tmp_path):
    for path, facts in files.items():
        if facts["points"] > 25_000:
            continue
        cloud = io.read_points(path)
        labels = np.arange(len(cloud)) % 7
        copy, labelled = tmp_path / f"copy_{path.name}", tmp_path / f"labelled_{path.name}"
        io.write_points(copy, cloud)
        io.write_predictions(path, labelled, labels)
        field = cloud.label_field or "label"
        for file, fields in ((copy, cloud.fields), (labelled, {**cloud.fields, field: labels})):
            again = io.read_points(file)
            np.testing.assert_array_equal(again.xyz, cloud.xyz, err_msg=file.name)
            assert again.fields.keys() == fields.keys(), file.name
            assert again.units == cloud.units
            for name, values in fields.items():
                np.testing.assert_array_equal(again.fields[name], values, err_msg=file.name)
