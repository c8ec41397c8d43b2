"""Seeded properties of the binary formats that are parsed or packed by hand."""

import gzip
import math
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image, PngImagePlugin

from conceptserve import InvalidInputError
from conceptserve.inputs.images import decode_image, decode_with_warning, open_file
from conceptserve.inputs.raw import raw_input
from conceptserve.server.transports.oip.messages import message
from conceptserve.server.transports.oip.tensors import add_output, datatype_of, read_inputs
from conceptserve_training.data.layouts.idx import read_idx
from test_bit_depth import COLOURS, RAMP, colour_png, colour_tiff, saved, spec

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def read_raw(datatype, shape, raw):
    request = message("ModelInferRequest")(raw_input_contents=[raw])
    request.inputs.add(name="x", datatype=datatype, shape=shape)
    return read_inputs(request)["x"]


def sent_and_read(datatype, values):
    add_output(response := message("ModelInferResponse")(), "x", datatype, values)
    return read_raw(datatype, response.outputs[0].shape, response.raw_output_contents[0])


def packed(elements):
    return b"".join(struct.pack("<I", len(one)) + one for one in elements)


@given(arrays.arrays(st.sampled_from(NUMBERS), SHAPES))
def test_a_tensor_of_numbers_comes_back_bit_for_bit(values):
    read = sent_and_read(datatype_of(values.dtype.str), values)
    assert (read.dtype, read.shape) == (values.dtype, values.shape)
    assert read.tobytes() == values.tobytes()


@given(st.lists(st.text(), min_size=1))
def test_a_tensor_of_text_comes_back_whole(texts):
    assert [one.decode() for one in sent_and_read("BYTES", texts)] == texts


@settings(max_examples=300)
@given(
    st.lists(st.binary(max_size=3), max_size=4), st.integers(-1, 4), st.integers(0, 5), st.data()
)
def test_raw_bytes_are_read_only_if_they_fill_the_shape_exactly(elements, count, cut, data):
    raw = packed(elements)
    raw = raw[: len(raw) - cut] + data.draw(st.binary(max_size=5))
    try:
        read = read_raw("BYTES", [count], raw)
    except InvalidInputError:
        assert not (raw == packed(elements) and count == len(elements) > 0)
    else:
        assert (len(read), packed(read)) == (count, raw)


@given(st.sampled_from(NUMBERS), st.lists(st.integers(-1, 3) | st.just(2**62)), st.binary())
def test_raw_numbers_are_read_only_if_they_fill_the_shape_exactly(layout, shape, raw):
    size = math.prod(shape) * np.dtype(layout).itemsize
    if len(shape) <= 5 and min(shape, default=1) > 0 and size == len(raw):
        assert read_raw(datatype_of(layout), shape, raw).tobytes() == raw
    else:
        with pytest.raises(InvalidInputError, match="the input 'x': got "):
            read_raw(datatype_of(layout), shape, raw)


def test_a_full_batch_of_a_wide_table_fits_in_one_tensor_of_text():
    assert read_raw("BYTES", [4096, 20], packed([b"1"] * 4096 * 20)).shape == (4096, 20)
    with pytest.raises(InvalidInputError, match="65538 values or more; expected 65537"):
        read_raw("BYTES", [65_537], bytes(4 * 70_000))
    with pytest.raises(InvalidInputError, match="expected at most 1,048,576 BYTES values"):
        read_raw("BYTES", [2**20 + 1], b"")


def test_a_number_that_its_datatype_cant_hold_is_refused():
    request = message("ModelInferRequest")()
    request.inputs.add(name="x", datatype="FP16", shape=[1]).contents.fp32_contents.append(1e6)
    with pytest.raises(InvalidInputError, match="not FP16 values"):
        read_inputs(request)


def with_sbit(values, bits):
    (chunks := PngImagePlugin.PngInfo()).add(b"sBIT", bytes([bits]))
    return saved(values, pnginfo=chunks)


WIDE_WRITERS = {
    "grey PNG": lambda values: saved(values[..., 0]),
    "grey TIFF": lambda values: saved(values[..., 0], "TIFF"),
    "PGM": lambda values: saved(values[..., 0], "PPM"),
    "a client's PNG": lambda values: raw_input(Image.fromarray(values[..., 0])).value,
    "colour PNG": colour_png,
    "little-endian TIFF": lambda values: colour_tiff(values, "<", deflated=False),
    "big-endian TIFF": lambda values: colour_tiff(values, ">", deflated=True),
}


@given(st.sampled_from([8, 10, 12, 14]), st.sampled_from(list(WIDE_WRITERS)), st.integers(0, 999))
def test_a_16_bit_file_gives_the_top_eight_of_the_bits_that_it_uses(bits, writer, seed):
    values = np.random.default_rng(seed).integers(2**bits, size=(16, 16, 3), dtype=np.uint16)
    if not writer.startswith(("colour", "little", "big")):
        values = values[..., :1]
    file = WIDE_WRITERS[writer](values)
    pixels, _, warning = decode_with_warning(file, spec(bits, values.shape[2]))
    assert (pixels == values >> (bits - 8)).all()
    assert not warning


@given(st.integers(1, 16), st.sampled_from([8, 10, 12, 14]), st.integers(0, 999))
def test_a_stated_depth_never_clips_the_values(stated, bits, seed):
    values = np.random.default_rng(seed).integers(2**bits, size=(16, 16), dtype=np.uint16)
    assert open_file(with_sbit(values, stated), 1).wide.white_level >= values.max()


@settings(max_examples=300)
@given(st.data())
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
def test_a_damaged_16_bit_header_gives_pixels_or_a_message(data):
    whole = [write(COLOURS << 4) for write in WIDE_WRITERS.values()] + [with_sbit(RAMP << 2, 12)]
    file = bytearray(data.draw(st.sampled_from(whole)))
    for place in data.draw(st.lists(st.integers(0, min(len(file), 120) - 1), max_size=2)):
        file[place] = data.draw(st.integers(0, 255))
    try:
        pixels, _ = decode_image(bytes(file), spec(12))
    except InvalidInputError as error:
        assert str(error).startswith("got ")  # noqa: PT017 (either outcome is right)
    else:
        assert (pixels.shape, pixels.dtype) == ((16, 16, 1), np.uint8)


def idx(values):
    return struct.pack(f">2xBB{values.ndim}I", 8, values.ndim, *values.shape) + values.tobytes()


def read_idx_files(folder, images, labels):
    (folder / "train-images-idx3-ubyte").write_bytes(images)
    (folder / "train-labels-idx1-ubyte").write_bytes(labels)
    return read_idx(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("idx")


PICTURES = arrays.arrays(np.uint8, arrays.array_shapes(min_dims=3, max_dims=3, max_side=4))


@given(PICTURES, st.sampled_from([bytes, gzip.compress]))
def test_idx_files_are_read_back(folder, pictures, pack):
    labels = pictures[:, 0, 0]
    examples = read_idx_files(folder, pack(idx(pictures)), pack(idx(labels)))
    assert [example.content.tolist() for example in examples] == pictures.tolist()
    assert [int(example.label) for example in examples] == labels.tolist()


@given(PICTURES, st.sampled_from([bytes, gzip.compress]), st.data())
def test_an_idx_file_with_a_wrong_header_or_length_is_refused(folder, pictures, pack, data):
    file = bytearray(idx(pictures))
    if data.draw(st.booleans()):
        file[data.draw(st.integers(0, 15))] ^= data.draw(st.integers(1, 255))
        file = pack(file)
    else:
        file = pack(file)[: -data.draw(st.integers(1, len(file)))]
    with pytest.raises(InvalidInputError, match="train-images-idx3-ubyte"):
        read_idx_files(folder, file, idx(pictures[:, 0, 0]))


@pytest.mark.parametrize("shape", [(2, 0, 0), (0, 2**32 - 1, 2**32 - 1)])
def test_an_idx_file_of_impossible_pictures_is_refused(folder, shape):
    images, labels = struct.pack(">2xBB3I", 8, 3, *shape), idx(np.zeros(shape[0], np.uint8))
    with pytest.raises(InvalidInputError, match="expected from one pixel"):
        read_idx_files(folder, images, labels)
