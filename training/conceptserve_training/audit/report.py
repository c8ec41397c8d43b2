"""Everything that an audit finds. Its fields are the card's JSON, and what --require names."""

from dataclasses import dataclass, field
from typing import Literal

from conceptserve.bundle.manifest import TaskName
from conceptserve_training.audit.comparison import Comparison
from conceptserve_training.audit.deletion import DeletionFigures
from conceptserve_training.audit.gallery import Gallery
from conceptserve_training.audit.held_out import HeldOutFigures
from conceptserve_training.audit.masks import MaskFigures
from conceptserve_training.audit.named import NamedFigures
from conceptserve_training.audit.patches import PatchFigures
from conceptserve_training.audit.protected import ProtectedFigures
from conceptserve_training.audit.requirements import Outcome
from conceptserve_training.audit.rewrites import RewriteFigures
from conceptserve_training.audit.rule_list import RuleFigures
from conceptserve_training.audit.shortcuts import Shortcut
from conceptserve_training.audit.terms import RelevanceFigures, TermsNeeded
from conceptserve_training.evaluation.curves import Epoch
from conceptserve_training.targets.classification import CalibrationBin, ClassFigures

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    level: Literal["problem", "caution"]
    check: str
    message: str


@dataclass(frozen=True)
class Location:
    checked: bool  # whether anything marked where the evidence should lie
    note: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """A part that doesn't apply to the model, or that the data can't measure, is None."""

    format_version: int = FORMAT_VERSION
    model: str
    version: int
    family: str
    sha256: str
    split: str
    examples: int
    scope: str  # `split` and `examples`, in words
    thorough: bool = False
    held_out: HeldOutFigures | None = None  # unlike the scores below, never of training examples

    verdict: Literal["passed", "caution", "untrustworthy"] = "passed"
    headline: str = ""
    problems: int = 0
    cautions: int = 0
    findings: list[Finding] = field(default_factory=list)
    requirements: list[Outcome] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # by part: why it wasn't measured

    task: TaskName
    positive: str | None
    thresholds: list[float]  # of the positive class, or of each label
    intended_coverage: float | None

    # The target's scores, under the keys that `evaluate --json` gives them.
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    exact_match: float | None = None
    auc: float | None = None
    average_precision: float | None = None
    recall: float | None = None
    precision: float | None = None
    f1: float | None = None
    log_loss: float | None = None
    calibration_error: float | None = None
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None
    coverage: float | None = None
    interval_width: float | None = None
    confusion: dict[str, dict[str, int]] | None = None  # by true class, then by predicted class
    labels: dict[str, dict[str, float | None]] | None = None

    guessing_accuracy: float | None  # the share of the most common class
    unfamiliar_share: float | None
    # These were measured at export, on that run's own held-out data.
    score: str  # the key of the score that the next three are
    exported_score: float | None
    baseline_score: float | None
    probe_score: float | None
    exported_accuracy: float | None
    baseline_accuracy: float | None
    probe_accuracy: float | None
    classes: dict[str, ClassFigures]
    calibration: list[CalibrationBin]
    terms_needed: TermsNeeded
    comparison: Comparison | None
    relevances: RelevanceFigures | None
    unnamed_share: float | None
    patches: PatchFigures | None
    location: Location | None = None
    masks: MaskFigures | None = None
    shortcuts: list[Shortcut] | None = None
    deletion: DeletionFigures | None = None
    named: NamedFigures | None
    rewrites: RewriteFigures | None = None
    rules: list[RuleFigures]
    protected: dict[str, ProtectedFigures]  # by column
    learning_curves: list[Epoch]
    gallery: Gallery
