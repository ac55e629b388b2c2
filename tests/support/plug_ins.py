"""Files that tests name as plug-ins."""

LOGITS_FUNCTIONS = """
import dataclasses, jspec

def halve(logits, text):
    return logits / 2

@dataclasses.dataclass(frozen=True)
class Config:
    token: int = 3

class Ban(jspec.LogitsFunction):
    def __init__(self, config: Config, target):
        self.token = config.token % target.vocab_size

    def __call__(self, logits, text):
        return logits.at[self.token].set(-float("inf"))
"""
