"""What a run measures besides its rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from jspec.common.errors import require, unknown
from jspec.core import plugins
from jspec.data.prompt import Prompt
from jspec.evaluation.scorers import SCORERS, Scorer, numeric_fault
from jspec.storage.fingerprints import fingerprint
from jspec.storage.identity import digest, options_of

Diagnose = Literal["off", "causes", "all"]
MAX_REPEATS = 1000


@dataclass(frozen=True)
class Measures:
    repeats: int = 1
    """Time the run this many times, in turns with plain decoding, for an interval around its speed."""
    scorer: str | None = None
    """Score each last turn against the prompt's answer: exact, number, or path/file.py:function."""
    likelihood: bool = False
    """Also measure the target's log-likelihood of each reply. A lossy verifier's is always measured."""
    diagnose: Diagnose = "causes"
    """causes notes why each replayed or traced round ended. all needs --replay, and also drafts at every position,
    for ceilings and for every smaller budget of nodes."""

    def __post_init__(self) -> None:
        require(1 <= self.repeats <= MAX_REPEATS, f"repeats must be from 1 to {MAX_REPEATS:,}, not {self.repeats}.")
        if self.diagnose not in get_args(Diagnose):
            raise unknown("diagnose", self.diagnose, get_args(Diagnose))

    def find_scorer(self) -> Scorer | None:
        return plugins.find("scorer", self.scorer, SCORERS).build if isinstance(self.scorer, str) else self.scorer

    def check(self, prompts: Sequence[Prompt], replay: bool) -> None:
        require(not replay or self.repeats == 1, "A replay has no speed, so it takes no repeats.")
        require(replay or self.diagnose != "all", "diagnose 'all' needs a recording. Add --replay.")
        if self.find_scorer():
            answers = {prompt.id: prompt.answer for prompt in prompts if prompt.answer is not None}
            require(answers, "A scorer needs prompts with an `answer`, and none of these has one.")
            for id, answer in answers.items() if self.scorer == "number" else ():
                require(not (fault := numeric_fault(answer)), f"The answer of prompt {id!r} {fault}.")

    def identity(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        found: Any = options_of(self)
        if scorer := self.find_scorer():
            answers = digest([prompt.answer for prompt in prompts])
            name = getattr(scorer, "__name__", None)
            found["scorer"] = {"name": name, "answers": answers, **fingerprint(scorer)}
        return found
