"""Reading the one frame of a DICOM file. Only `images` imports this, when such a file arrives.

No error quotes the file or pydicom, since either could hold a patient's details.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image
from pydicom import Dataset, FileMetaDataset, dcmread, uid
from pydicom.encaps import get_frame
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels.utils import pixel_array
from pydicom.tag import Tag

from conceptserve.errors import InvalidInputError
from conceptserve.inputs.dicom_levels import shown_levels
from conceptserve.inputs.image_size import require_short_sides

# The groups that describe the pixels and hold them, and the few other elements that are needed.
_TAGS: list[int] = [
    *map(Tag, range(0x00280002, 0x00280122)),
    *map(Tag, range(0x00281050, 0x00281224)),
    *map(Tag, ("ICCProfile", "ModalityLUTSequence", "VOILUTSequence", "PresentationLUTShape")),
    *map(Tag, ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")),
    *map(Tag, ("PixelData", "FloatPixelData", "DoubleFloatPixelData")),
]
# Named, so that training and serving decode alike whichever other plugins are installed.
_DECODERS = {
    **dict.fromkeys(uid.UncompressedTransferSyntaxes, ""),
    uid.RLELossless: "pydicom",
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEGExtended12Bit: "pillow",
    uid.JPEG2000Lossless: "pillow",
    uid.JPEG2000: "pillow",
}


class DicomFile:
    """Checks the header when it is made, and decodes the pixels only in `shown`."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        with _refusing_damage():
            self._dataset = dataset = _read(data, max_bytes=3 * max_pixels)
            _require_one_frame(dataset)
            self.pixel_count: int = dataset.Rows * dataset.Columns
            if self.pixel_count > max_pixels:
                raise Image.DecompressionBombError
            require_short_sides(dataset.Columns, dataset.Rows)
            self._decoder = _decoder_for(dataset)

    def shown(self) -> Image.Image:
        """An 8-bit grey or colour image, whose only metadata is any colour profile."""
        with _refusing_damage():
            pixels = pixel_array(self._dataset, index=0, decoding_plugin=self._decoder)
            image = Image.fromarray(shown_levels(pixels, self._dataset))
            image.info = {"icc_profile": self._dataset.get("ICCProfile")}
            return image


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, Image.DecompressionBombError):
        raise
    except Exception:  # pydicom raises many types
        raise InvalidInputError(
            "got a damaged DICOM file; expected one that is complete, with a header that fits its "
            "pixels. Export it again"
        ) from None


def _read(data: bytes, max_bytes: int) -> Dataset:
    read_preamble(file := io.BytesIO(data), force=True)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    syntax = meta.get("TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:  # dcmread would unpack it without a limit
        unpacked = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), max_bytes)
        if len(unpacked) == max_bytes:
            raise Image.DecompressionBombError
        dataset = read_dataset(io.BytesIO(unpacked), False, True, specific_tags=_TAGS)
    else:
        dataset = dcmread(io.BytesIO(data), force=True, specific_tags=_TAGS)
    if not syntax:  # an old file, whose encoding pydicom has guessed
        is_little = dataset.original_encoding[1]
        syntax = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _require_one_frame(dataset: Dataset) -> None:
    if (bits := int(dataset.get("BitsAllocated") or 0)) > 16:
        raise InvalidInputError(
            f"got a DICOM file of {bits} bits a value; expected at most 16. Export it as a PNG"
        )
    if not dataset.get("PixelData"):
        raise InvalidInputError(
            "got a DICOM file with no pixels, such as a report or a file that was cut short; "
            "expected one that holds an image"
        )
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise InvalidInputError(
            f"got a DICOM file of {frames} frames; expected one. Save each frame as its own file"
        )


def _decoder_for(dataset: Dataset) -> str:
    syntax = dataset.file_meta.TransferSyntaxUID
    decoder = _DECODERS.get(syntax)
    is_wide_jpeg = syntax == uid.JPEGExtended12Bit or dataset.SamplesPerPixel > 1
    if decoder is None or (decoder == "pillow" and is_wide_jpeg and dataset.BitsStored > 8):
        name = syntax.name if syntax in uid.AllTransferSyntaxes else "an unknown transfer syntax"
        raise InvalidInputError(
            f"got a DICOM file of {int(dataset.BitsStored)} bits in {name}; expected no "
            "compression, RLE, 8-bit lossy JPEG, or JPEG 2000 in grey or 8-bit colour. Decompress "
            "it, for example with `gdcmconv --raw`"
        )
    if decoder == "pillow":  # the frame has a size of its own, which must be within the limit too
        frame = io.BytesIO(get_frame(dataset.PixelData, 0, number_of_frames=1))
        with Image.open(frame, formats=("JPEG", "JPEG2000")) as image:
            if image.size != (dataset.Columns, dataset.Rows):
                raise ValueError("the frame's size isn't the header's")
    return decoder
