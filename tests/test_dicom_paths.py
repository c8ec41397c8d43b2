"""DICOM files in older checkpoints' folders, in raw HTTP bodies and in enrolment."""

from unittest import mock

import numpy as np
import pytest

from conceptserve import InvalidInputError
from conceptserve_training import export, train
from conceptserve_training.revise.enrolment import enroll
from released.test_released_checkpoints import stopping_before_onnx
from servers import fetch, serving
from test_dicom import RAMP, WINDOW, dicom
from test_retraining import marked_pictures


def test_a_checkpoint_that_passed_over_dicom_files_still_exports(tmp_path, where):
    data = marked_pictures(tmp_path / "scans", ["green", "red"], 0)
    with stopping_before_onnx():
        train("pcn", data, settings={"epochs": 5}, **where)
    checkpoint = where["checkpoints"] / "scans-1.safetensors"
    for name in ("scan.dcm", "IM0001"):
        (data / "red" / name).write_bytes(dicom(RAMP, **WINDOW))
    with mock.patch("conceptserve_training.api.export_bundle") as write:
        export(checkpoint, out=where["out"])
    assert sum(map(len, write.call_args.args[1].dataset.splits.values())) == 80
    (data / "red" / "0.png").unlink()
    with pytest.raises(InvalidInputError, match="is not the data that"):
        export(checkpoint, out=where["out"])


def test_a_body_whose_preamble_is_text_is_still_dicom(directory):
    file = dicom(RAMP, **WINDOW)
    preambles = (file[:128], b"Written by a scanner, version 3", b"[scanner 3]")
    with serving(directory, only=("fashion",)) as server:
        replies = [
            fetch(server, "/v1/models/fashion:predict", text.ljust(128) + file[128:])
            for text in preambles
        ]
    assert [reply.status for reply in replies] == [200] * 3
    assert len({reply.json["probability"] for reply in replies}) == 1


def test_enrolment_finds_files_without_a_suffix(tmp_path, where):
    data = marked_pictures(tmp_path / "colours", ["green", "red"], 0)
    bundle = train("protonet", data, settings={"episodes": 20}, **where)
    (folder := tmp_path / "scans").mkdir()
    for name, pixels in (("IM0001", RAMP), ("IM0002", np.ascontiguousarray(RAMP.T))):
        (folder / name).write_bytes(dicom(pixels, **WINDOW))
    (folder / "README").write_text("no picture")
    assert enroll(bundle, "scan", [folder], None, exemplars=True).images == 2
