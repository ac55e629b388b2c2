"""The public API. Use these names as `jspec.NAME`; everything else may change."""

from jspec.cache import StateSpec
from jspec.decode import Decoder, Round, State, prefill, start, step
from jspec.drafters.eagle import EagleDrafter
from jspec.drafters.grow import Choices, Frontier, grow
from jspec.drafters.merged import MergedDrafter
from jspec.drafters.model import ModelDrafter
from jspec.drafters.ngram import NgramConfig, NgramDrafter
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.methods import build_decoder
from jspec.engine.policy import Bandit, Call, Policy
from jspec.engine.requests import Request, Sample
from jspec.engine.traces import explain_step
from jspec.errors import JspecError
from jspec.evaluation.audit import AuditReport, audit
from jspec.evaluation.evaluate import evaluate
from jspec.evaluation.prompt_files import Prompt
from jspec.evaluation.prompts import load_prompts
from jspec.evaluation.report import write_report
from jspec.evaluation.results import Results
from jspec.models.corpus import Corpus
from jspec.models.export import export_head
from jspec.models.head import Head
from jspec.models.head_files import load_head, save_head
from jspec.models.layers import DecoderLayer, Linear, RMSNorm
from jspec.models.loading import load_target
from jspec.models.model import Model
from jspec.protocols import FINAL_TAP, Commit, Drafter, Verifier
from jspec.sampling import Sampling, draw, uniform
from jspec.settings import Settings
from jspec.training.config import TrainConfig
from jspec.training.corpus import CorpusConfig, build_corpus
from jspec.training.losses import Prediction
from jspec.training.train import train
from jspec.tree import Tree, TreeShape
from jspec.workflows.experiment import run_experiment

__all__ = [
    "FINAL_TAP",
    "AuditReport",
    "Bandit",
    "Call",
    "Choices",
    "Commit",
    "Corpus",
    "CorpusConfig",
    "Decoder",
    "DecoderLayer",
    "Drafter",
    "EagleDrafter",
    "Engine",
    "EngineConfig",
    "Frontier",
    "Head",
    "JspecError",
    "Linear",
    "MergedDrafter",
    "Model",
    "ModelDrafter",
    "NgramConfig",
    "NgramDrafter",
    "Policy",
    "Prediction",
    "Prompt",
    "RMSNorm",
    "Request",
    "Results",
    "Round",
    "Sample",
    "Sampling",
    "Settings",
    "State",
    "StateSpec",
    "TrainConfig",
    "Tree",
    "TreeShape",
    "Verifier",
    "audit",
    "build_corpus",
    "build_decoder",
    "draw",
    "evaluate",
    "explain_step",
    "export_head",
    "grow",
    "load_head",
    "load_prompts",
    "load_target",
    "prefill",
    "run_experiment",
    "save_head",
    "start",
    "step",
    "train",
    "uniform",
    "write_report",
]
