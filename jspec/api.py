"""The public API. Use these names as `jspec.NAME`; everything else may change."""

from jspec.build import build_decoder
from jspec.cache.attention import CachedAttention, causal_mask
from jspec.cache.keys_values import KVCache, LayerView
from jspec.cache.recurrent import RecurrentState
from jspec.cache.spec import StateSpec
from jspec.common.errors import JspecError
from jspec.core.context import DraftContext
from jspec.core.growth import Candidates, Growth
from jspec.core.logits_function import LogitsFunction, NodeText
from jspec.core.node_probs import NodeProbs
from jspec.core.protocols import FINAL_TAP, Commit, Drafter, Verifier
from jspec.core.sampling import Sampling, draw, uniform
from jspec.core.settings import Settings
from jspec.core.tree import DraftShape, Tree, TreeShape
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.data.corpus import Corpus
from jspec.data.prompt import Prompt
from jspec.data.prompts import load_prompts
from jspec.data.sample import CorpusSample
from jspec.decode import Decoder, Round, State, prefill, step
from jspec.deploy.check import HeadCheck, check_head
from jspec.deploy.export import export_for, export_head
from jspec.drafters.growth import Beam
from jspec.drafters.growth.best_first import BestFirst
from jspec.drafters.growth.choices import Choices, Frontier
from jspec.drafters.growth.fixed import FixedConfig, FixedShape
from jspec.drafters.growth.levels import grow
from jspec.drafters.merged import MergedDrafter
from jspec.drafters.model import ModelDrafter
from jspec.drafters.ngram import NgramConfig, NgramDrafter
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.policy import Bandit, Call, Policy
from jspec.engine.prompting import start
from jspec.engine.requests import Request, Sample
from jspec.engine.traces import explain_step
from jspec.evaluation.audit import AuditReport, audit
from jspec.evaluation.costs import RoundCosts
from jspec.evaluation.evaluate import evaluate
from jspec.evaluation.metrics import acceptance_by_version
from jspec.evaluation.misreadings import Misreadings, Reading, measure_misreadings
from jspec.evaluation.results import Results
from jspec.heads.block_drafter import BlockDrafter
from jspec.heads.eagle_drafter import EagleDrafter
from jspec.heads.files import load_head, save_head
from jspec.heads.head import Anchors, Head
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.models.checkpoint import Checkpoint
from jspec.models.family_table import FAMILIES
from jspec.models.layers import MLP, Attention, DecoderLayer, Embedding, LayerConfig, Linear, RMSNorm
from jspec.models.loading import load_target
from jspec.models.mixer import Mixer
from jspec.models.model import Model
from jspec.models.origin import Origin
from jspec.models.outline import Outline
from jspec.models.planned_model import PlannedModel
from jspec.models.plans import LayerPlan
from jspec.models.rope import Rope
from jspec.models.saving import save_target
from jspec.models.target import Target
from jspec.report import write_report
from jspec.report.diagnosis import Diagnosis
from jspec.report.drawing import plot
from jspec.report.paper import PaperTable, paper_table
from jspec.servers.client import Endpoint
from jspec.training.config import TrainConfig
from jspec.training.losses import Prediction
from jspec.training.scoring import SampleBatch, score_tokens
from jspec.training.train import train
from jspec.workflows.experiment import run_experiment
from jspec.workflows.served import evaluate_server

__all__ = [
    "FAMILIES",
    "FINAL_TAP",
    "MLP",
    "Anchors",
    "Attention",
    "AuditReport",
    "Bandit",
    "Beam",
    "BestFirst",
    "BlockDrafter",
    "CachedAttention",
    "Call",
    "Candidates",
    "Checkpoint",
    "Choices",
    "Commit",
    "Corpus",
    "CorpusConfig",
    "CorpusSample",
    "Decoder",
    "DecoderLayer",
    "Diagnosis",
    "DraftContext",
    "DraftShape",
    "Drafter",
    "EagleDrafter",
    "Embedding",
    "Endpoint",
    "Engine",
    "EngineConfig",
    "FixedConfig",
    "FixedShape",
    "Frontier",
    "Growth",
    "Head",
    "HeadCheck",
    "HiddenStatesConfig",
    "JspecError",
    "KVCache",
    "LayerConfig",
    "LayerPlan",
    "LayerView",
    "Linear",
    "LogitsFunction",
    "MergedDrafter",
    "Misreadings",
    "Mixer",
    "Model",
    "ModelDrafter",
    "NgramConfig",
    "NgramDrafter",
    "NodeProbs",
    "NodeText",
    "Origin",
    "Outline",
    "PaperTable",
    "PlannedModel",
    "Policy",
    "Prediction",
    "Prompt",
    "RMSNorm",
    "Reading",
    "RecurrentState",
    "Request",
    "Results",
    "Rope",
    "Round",
    "RoundCosts",
    "Sample",
    "SampleBatch",
    "Sampling",
    "Settings",
    "State",
    "StateSpec",
    "Target",
    "TrainConfig",
    "Tree",
    "TreeShape",
    "Verifier",
    "acceptance_by_version",
    "audit",
    "build_corpus",
    "build_decoder",
    "causal_mask",
    "check_head",
    "draw",
    "evaluate",
    "evaluate_server",
    "explain_step",
    "export_for",
    "export_head",
    "grow",
    "load_head",
    "load_prompts",
    "load_target",
    "measure_misreadings",
    "paper_table",
    "plot",
    "prefill",
    "run_experiment",
    "save_head",
    "save_target",
    "score_tokens",
    "start",
    "step",
    "train",
    "uniform",
    "write_report",
]
