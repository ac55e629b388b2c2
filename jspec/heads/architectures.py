"""The built-in heads, by name."""

from jspec.heads.assistant import Assistant
from jspec.heads.block import BlockHead, DSpark
from jspec.heads.dflash2 import DFlash2
from jspec.heads.eagle import Eagle1, Eagle3
from jspec.heads.mtp import Mtp

ARCHITECTURES = {
    "eagle3": Eagle3,
    "eagle1": Eagle1,
    "dflash": BlockHead,
    "dflash2": DFlash2,
    "dspark": DSpark,
    "mtp": Mtp,
    "assistant": Assistant,
}
