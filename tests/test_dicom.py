"""DICOM files are read as a viewer shows them, wherever pictures are taken."""

import io
import sys
import traceback
import zipfile
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

import conceptserve_training
from conceptserve import Client, InvalidInputError, load
from conceptserve.cli.input_files import InputReader
from conceptserve.display.picture import draw_picture
from conceptserve.inputs import images
from conceptserve.inputs.images import encode_image, open_upright
from conceptserve_training.data.sources import read_source
from servers import fetch, serving

PATIENT = "Featherstonehaugh"
RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
COLOURS = np.dstack([RAMP, RAMP.T, 255 - RAMP]).astype(np.uint8)
WINDOW = {"WindowCenter": 128, "WindowWidth": 256}


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def dicom(pixels, colours="MONOCHROME2", syntax=uid.ExplicitVRLittleEndian, **elements):
    dataset = item(PatientName=PATIENT, SOPClassUID=uid.SecondaryCaptureImageStorage)
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, colours, 8 * pixels.itemsize)
    dataset.update(elements)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def table(values, first=0, bits=16):
    return [item(LUTDescriptor=[len(values), first, bits], LUTData=values.astype("<u2").tobytes())]


def sample(name):
    return (files("pydicom") / "data" / "test_files" / f"{name}.dcm").read_bytes()


def shown(file):
    return np.asarray(open_upright(file, 1)[0])


RESCALE = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}
SIGNED = RAMP.astype(np.int16) - 128
STEPS = np.arange(4096)
FRAME = item(
    PixelValueTransformationSequence=[item(**RESCALE)], FrameVOILUTSequence=[item(**WINDOW)]
)
PALETTE = {
    f"{name}PaletteColorLookupTable{part}": value
    for name, levels in zip(("Red", "Green", "Blue"), COLOURS.reshape(-1, 3).T, strict=True)
    for part, value in (
        ("Descriptor", [256, 0, 16]),
        ("Data", (levels.astype("<u2") << 8).tobytes()),
    )
}
CASES = {
    "window": (dicom(RAMP * 2, **WINDOW), (RAMP * 2).clip(max=255)),
    "first window": (dicom(RAMP, WindowCenter=[128, 9], WindowWidth=[256, 9]), RAMP),
    "rescale": (dicom(RAMP * 2 + 2000, **RESCALE, **WINDOW), RAMP),
    "signed": (dicom(SIGNED, WindowCenter=0, WindowWidth=256), RAMP),
    "inverted": (dicom(RAMP, "MONOCHROME1", **WINDOW), 255 - RAMP),
    "inverted once": (dicom(RAMP, "MONOCHROME1", PresentationLUTShape="INVERSE"), 255 - RAMP),
    "modality table": (dicom(RAMP, ModalityLUTSequence=table(STEPS // 2), **WINDOW), RAMP // 2),
    "voi table": (dicom(RAMP * 16, VOILUTSequence=table(STEPS // 16, bits=8), **WINDOW), RAMP),
    "enhanced": (dicom(RAMP * 4 + 2000, SharedFunctionalGroupsSequence=[FRAME]), RAMP * 2),
    "no window": (dicom(SIGNED * 200), RAMP),
    "empty window": (dicom(RAMP * 9, WindowCenter=None, WindowWidth=0, RescaleSlope=None), RAMP),
    "no window in 8 bits": (dicom((RAMP // 2).astype(np.uint8)), RAMP // 2),
    "padding": (
        dicom(np.vstack([RAMP + 900, RAMP * 0]), PixelPaddingValue=0),
        np.vstack([RAMP, RAMP * 0]),
    ),
    "flat": (dicom(RAMP * 0 + 5), RAMP * 0),
    "deflated": (dicom(RAMP, syntax=uid.DeflatedExplicitVRLittleEndian), RAMP),
    "no preamble": (dicom(RAMP, syntax=uid.ImplicitVRLittleEndian)[132:], RAMP),
    "colour": (dicom(COLOURS, "RGB"), COLOURS),
    "16-bit colour": (dicom(COLOURS.astype(np.uint16) << 8, "RGB"), COLOURS),
    "palette": (dicom(RAMP.astype(np.uint8), "PALETTE COLOR", **PALETTE), COLOURS),
}


@pytest.mark.parametrize(("file", "expected"), CASES.values(), ids=CASES)
def test_pixels_are_what_a_viewer_shows(file, expected):
    assert np.array_equal(shown(file), expected.clip(max=255))


@pytest.mark.parametrize("variant", ["RLE", "bigendian", "implicit", "jp2klossless"])
def test_lossless_transfer_syntaxes_give_the_same_pixels(variant):
    assert np.array_equal(shown(sample(f"MR_small_{variant}")), shown(sample("MR_small")))


@pytest.mark.parametrize("name", ["SC_rgb_jpeg_dcmtk", "SC_ybr_full_422_uncompressed"])
def test_ybr_becomes_rgb(name):
    assert np.abs(shown(sample(name)).astype(int) - shown(sample("SC_rgb_rle"))).mean() < 5


LARGER_FRAME = encapsulate([encode_image(Image.new("L", (64, 64)), "JPEG")])
REFUSED = {
    "3 frames; expected one": dicom(np.stack([RAMP] * 3)),
    "no pixels": sample("reportsi"),
    "JPEG-LS Lossless.*Decompress": sample("MR_small_jpeg_ls_lossless"),
    "12 bits in JPEG Extended": sample("JPGExtended"),
    "32 bits a value": sample("rtdose_1frame"),
    "more than 80 megapixels": dicom(RAMP, Rows=9000, Columns=9000),
    "damaged": dicom(RAMP)[:-100],
    "damaged DICOM": dicom(RAMP).replace(b"MONOCHROME2", PATIENT[:11].encode()),
    "a header that fits": dicom(
        RAMP.astype(np.uint8), syntax=uid.JPEGBaseline8Bit, PixelData=LARGER_FRAME
    ),
}


@pytest.mark.parametrize(("message", "file"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_says_why_and_quotes_nothing(message, file):
    with pytest.raises(InvalidInputError, match=message) as caught:
        shown(file)
    assert PATIENT[:8] not in "".join(traceback.format_exception(caught.value))


def test_a_deflated_file_is_unpacked_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)
    syntax = uid.DeflatedExplicitVRLittleEndian
    with pytest.raises(InvalidInputError, match="more than 1 megapixels"):
        shown(dicom(RAMP, syntax=syntax, EncapsulatedDocument=bytes(4 * 10**6)))


def test_without_pydicom_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InvalidInputError, match=r"pip install '\.\[dicom\]'"):
        shown(CASES["window"][0])


def test_files_are_found_with_or_without_a_suffix(tmp_path):
    (folder := tmp_path / "data" / "a").mkdir(parents=True)
    names = ["1.2.840.7", "IM0001", "scan.DCM"]
    for name in [*names, "DICOMDIR"]:
        (folder / name).write_bytes(dicom(RAMP))
    (folder / "LICENSE").write_text("Not a picture. " * 20)
    expected = [folder / name for name in names]
    assert [one.value for one in InputReader(columns=()).read(str(folder))] == expected
    assert [one.content for one in read_source(folder.parent).examples] == expected
    listing = tmp_path / "list.csv"
    listing.write_text("site,file,label\n" + "".join(f"x,data/a/{name},a\n" for name in names))
    assert [one.content for one in read_source(listing).examples] == expected


def test_data_that_was_converted_from_dicom_is_read_without_it(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "scan.dcm").write_bytes(dicom(RAMP))
    Image.new("L", (4, 4)).save(picture := tmp_path / "a" / "scan.png")
    assert [one.content for one in read_source(tmp_path).examples] == [picture]
    (listing := tmp_path / "list.csv").write_text("scan,file,label\na/scan.dcm,a/scan.png,a\n")
    assert [one.content for one in read_source(listing).examples] == [picture]
    listing.write_text("scan,age,label\nelsewhere.dcm,50,a\n")
    assert read_source(listing).kind == "table"


def test_every_way_in_gives_the_answer_for_the_same_png(directory, garment):
    pixels = shown(garment).astype(np.uint16)
    file = dicom((255 - pixels) * 2 + 2000, "MONOCHROME1", **RESCALE, **WINDOW)
    with serving(directory) as server, Client(server.grpc) as client:
        expected, reply = client.predict("fashion", garment), client.predict("fashion", file)
        posted = fetch(
            server, "/v1/models/fashion:predict", file, {"Content-Type": "application/dicom"}
        )
    assert reply.explanation == expected.explanation
    assert posted.json["probability"] == pytest.approx(expected.probability)
    concept = load(directory / "fashion").get_concept
    assert draw_picture(file, reply, concept) == draw_picture(garment, reply, concept)


def test_a_bundle_holds_nothing_from_the_headers(digit_folders, tmp_path):
    for file in sorted(digit_folders.glob("train/*/*"))[::4]:
        (folder := tmp_path / "data" / file.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / file.stem).write_bytes(dicom(np.asarray(Image.open(file), np.uint16), **WINDOW))
    folders = {"out": tmp_path / "out", "checkpoints": tmp_path / "checkpoints"}
    path = conceptserve_training.train(
        "protonet", tmp_path / "data", settings={"episodes": 2}, **folders
    )
    with zipfile.ZipFile(path / "exemplars.zip") as archive:
        exemplars = list(map(archive.read, archive.namelist()))
    assert exemplars
    assert not any(Image.open(io.BytesIO(exemplar)).info for exemplar in exemplars)
    assert not any(PATIENT.encode() in file.read_bytes() for file in path.iterdir())
    model = load(path)
    assert model.predict(folder / file.stem).explanation == model.predict(file).explanation
