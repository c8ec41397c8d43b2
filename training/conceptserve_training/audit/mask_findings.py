"""Judging where the evidence lies, and saying so when that wasn't checked.

`peak` isn't judged, since a crack can be thinner than a cell.
"""

from collections.abc import Iterator
from typing import Literal

from conceptserve.bundle.manifest import ImageSpec, Manifest
from conceptserve_training.audit.masks import Hits, MaskFigures
from conceptserve_training.audit.patches import PatchFigures
from conceptserve_training.audit.report import Finding, Location

_ENOUGH = 10  # pictures, for every check
_FEWEST = 5  # for the check that the box is rarely on the region
_RARELY, _USUALLY = 0.5, 0.8
_WHOLE_PICTURE = 0.8  # a region of this share leaves too little to miss
_CLASSES_SHOWN = 5

_Fault = tuple[Literal["problem", "caution"], str]


def location_checked(
    manifest: Manifest, masks: MaskFigures | None, patches: PatchFigures | None
) -> Location | None:
    if not isinstance(manifest.input, ImageSpec):
        return None
    if masks and masks.overall:
        return Location(True, "Location was checked against masks.")
    if patches and (patches.on_object or patches.part_purity):
        return Location(True, "Location was checked against the boxes or parts in the data.")
    why = "To see whether the boxes fall on what matters, pass --masks FOLDER."
    if masks:
        why = "No picture with a marked region was answered rightly."
    elif not manifest.patch_grid:
        why = f"A {manifest.family} gives no boxes, so masks can't be used."
    return Location(False, f"Location was not checked. {why}")


def check_masks(masks: MaskFigures) -> Iterator[Finding]:
    overall = masks.overall
    if not overall or overall.examples < _ENOUGH:
        yield Finding(
            "caution",
            "location",
            f"Too few pictures to judge location: {overall.examples if overall else 0}, and it "
            f"takes {_ENOUGH}. Of the {masks.masked} audited with a mask, it leaves out "
            f"{masks.wrong} for a wrong answer and {masks.empty} for an empty mask.",
        )
    if not overall:
        return
    if overall.region_share > _WHOLE_PICTURE:
        yield Finding(
            "caution",
            "location",
            f"The masks mark {overall.region_share:.0%} of their pictures, so any box touches "
            "them. The region should be white or coloured, and the rest black.",
        )
    if fault := _fault(overall):
        yield Finding(fault[0], "location", f"Among right answers, {fault[1]}.")
    if len(masks.classes) < 2:
        return
    faults = {name: fault for name, hits in masks.classes.items() if (fault := _fault(hits))}
    for level in ("problem", "caution"):
        names = [name for name in faults if faults[name][0] == level]
        names.sort(key=lambda name: masks.classes[name].box.value or 0)
        parts = [f"for {name!r}, {faults[name][1]}" for name in names[:_CLASSES_SHOWN]]
        if len(names) > _CLASSES_SHOWN:
            parts.append(f"and {len(names) - _CLASSES_SHOWN} more classes")
        if parts:
            yield Finding(level, "location by class", f"By class: {'; '.join(parts)}.")


def _fault(hits: Hits) -> _Fault | None:
    rate, count = hits.box.value or 0, hits.examples
    touches = f"the top box touches the marked region in {round(rate * count)} of {count}"
    if count < _ENOUGH:
        is_clear = count >= _FEWEST and (hits.box.high or 1) < _RARELY
        return ("problem", f"{touches} pictures") if is_clear else None
    touches += f" ({rate:.0%}, and {hits.box_chance:.0%} by chance)"
    if rate < _RARELY:
        return "problem", touches
    if hits.region_share <= _WHOLE_PICTURE:
        # A large region is hard to miss, so there the map may show what the box can't.
        if not (hits.box_above_chance or (rate >= _USUALLY and hits.map_above_chance)):
            return "problem", f"{touches}, which is not clearly above chance"
        if not hits.map_above_chance:
            return "problem", (
                f"{hits.map.value:.1%} of the map lies on the marked region, which is not clearly "
                f"above the region's {hits.region_share:.1%} of the picture"
            )
    return ("caution", f"{touches}, where {_USUALLY:.0%} is wanted") if rate < _USUALLY else None
