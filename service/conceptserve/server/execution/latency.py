"""How long a model's work takes. Threads may race to record, which at worst loses a sample."""

import math

# First guesses, from photos in JPEG.
_DECODE_SECONDS_PER_BYTE = 2e-8
_DECODE_SECONDS_PER_INPUT = 0.05
_MOST_RISE = 4  # the factor by which one sample can raise the time to decode an input


class MovingAverage:
    """Recent seconds for each unit of work. It is wall time, so it rises when cores are shared."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self._seconds = self._units = 0.0

    def record(self, seconds: float, units: int) -> None:
        if units:
            seconds, total = 0.9 * self._seconds + seconds, 0.9 * self._units + units
            self._seconds, self._units, self.value = seconds, total, seconds / total


class DecodingEstimate:
    """One model's time to decode inputs that it has not yet looked at.

    Neither their size nor their number predicts it alone: a small file may hold many pixels, and
    many small files may follow a photo. Too high an estimate refuses calls that an idle server
    could answer, and too low a one is corrected by the next sample. So it gives the lower of the
    two, and it takes several slow inputs to raise it far.
    """

    def __init__(self) -> None:
        self._per_byte = MovingAverage(_DECODE_SECONDS_PER_BYTE)
        self._per_input = MovingAverage(_DECODE_SECONDS_PER_INPUT)

    def record(self, seconds: float, inputs: int, size: int) -> None:
        if seconds > _DECODE_SECONDS_PER_INPUT:
            usual = max(self._per_input.value, _DECODE_SECONDS_PER_INPUT)
            seconds = min(seconds, _MOST_RISE * usual * inputs)
        self._per_byte.record(seconds, size)
        self._per_input.record(seconds, inputs)

    def expected(self, inputs: float, size: float) -> float:
        return min(inputs * self._per_input.value, size * self._per_byte.value)


class LatencyEstimate:
    """One model's time for an input.

    An input that needs a search, for a counterfactual or suggestions, takes up to a thousand times
    as long as an ordinary one. So the two are estimated separately.
    """

    def __init__(self, guess: float, max_batch: int) -> None:
        self._ordinary, self._search = MovingAverage(guess), MovingAverage(guess)
        self._fastest = math.inf  # of the graph alone, for each input
        self._largest_run, self._max_batch = 0, max_batch

    def record(self, inputs: int, searches: int, graph_seconds: float, seconds: float) -> None:
        """One run, of whose `inputs` some needed `searches`. `seconds` includes explaining."""
        if searches:
            self._search.record(seconds, searches)
        else:
            self._ordinary.record(seconds, inputs)
        self._fastest = min(self._fastest, graph_seconds / inputs)
        self._largest_run = max(self._largest_run, inputs)

    def expected(self, inputs: float, searches: float) -> float:
        return (inputs - searches) * self._ordinary.value + searches * self._search.value

    def at_least(self, inputs: int) -> float:
        """A lower bound. A call with less time is told not to retry, so this must not be high.

        Neither options nor load can raise it. Larger batches cost less for each input, so it is
        extrapolated only once a full batch has been timed.
        """
        if self._largest_run < self._max_batch:
            inputs = min(inputs, self._largest_run)
        return inputs * self._fastest if inputs else 0.0
