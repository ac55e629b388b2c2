"""The built-in heads, by name."""

from jspec.heads.block import BlockHead, DSpark
from jspec.heads.eagle import Eagle1, Eagle3

ARCHITECTURES = {"eagle3": Eagle3, "eagle1": Eagle1, "dflash": BlockHead, "dspark": DSpark}
