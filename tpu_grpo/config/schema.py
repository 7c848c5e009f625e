"""A run's settings: frozen, typed, and closed to unknown keys. Imports no JAX."""

import enum
import math
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_serializer, field_validator, model_validator

from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields

PACK_MULTIPLE = 128
"""Splash attention's smallest block."""
SAMPLER_COPY_LIMIT = 4 << 30
"""Bytes of weights a chip up to which each of JaxRollout's data shards decodes from its own copy."""
IN_PYTHON = "<python>"
"""Stands in a config for the tasks that a program gave to GRPOTrainer, and starts the name of such a reward."""
SELF_VERIFICATION = "self_verification"
"""The name of the built-in task hook."""

TRUNCATED_SAMPLING = (
    "top_k and top_p are for evaluation only. The sampler renormalises over the tokens that it keeps and "
    "the trainer cannot, so the importance ratio would be below 1 at unchanged weights."
)


class Holds(enum.Flag):
    """Marks a setting whose text is more than text. Loading, `launch`, secrets and digests all go by these marks."""

    DATA = enum.auto()
    """A file, a folder, a URL or a Hub id."""
    MODEL = enum.auto()
    """The same, but too large to travel with the config."""
    CODE = enum.auto()
    """`file.py:name`, `module:name` or a built-in's name."""
    COMMAND = enum.auto()
    """Words, of which any may be a file."""
    ARGUMENTS = enum.auto()
    """Values by name, whose meaning only their reader knows. Another mark beside this says what they may be."""
    SECRETS = enum.auto()
    """It may say `${env:NAME}`. In any other setting, that is plain text."""


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float | dict) else value


def _words(value: object) -> object:
    if isinstance(value, str):
        raise ValueError("write a list of words, such as [python, agent.py]; no shell reads it")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Weight = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(gt=0, le=1)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)]
Code = Annotated[Name | None, Holds.CODE]
Arguments = Annotated[Fields, Holds.ARGUMENTS | Holds.SECRETS]
Dtype = Literal["float32", "bfloat16"]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Section(BaseModel):
    """A part of the config. docs/configuration.md gives each key's meaning."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_unsets(cls, value: object) -> object:
        """Where None has no meaning of its own, it stands for the default."""
        if not isinstance(value, dict):
            return value
        never_none = {name for name, field in cls.model_fields.items() if type(None) not in get_args(field.annotation)}
        return {key: item for key, item in value.items() if item is not None or key not in never_none}


class Lora(Section):
    """`model.lora`: the adapters that train in place of the weights."""

    rank: Count = 16
    alpha: Positive = 32.0
    targets: Annotated[tuple[Projection, ...], BeforeValidator(_listed), Field(min_length=1)] | None = None

    @field_validator("targets")
    @classmethod
    def _in_one_form(cls, targets: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Runs with the same adapters compare equal, however the targets were listed."""
        chosen = tuple(name for name in get_args(Projection) if name in (targets or ()))
        return chosen if 0 < len(chosen) < len(get_args(Projection)) else None

    @property
    def projections(self) -> tuple[str, ...]:
        """Those that get adapters."""
        return self.targets or get_args(Projection)


class MaxText(Section):
    """`model.maxtext`: a model that MaxText builds."""

    name: Name
    checkpoint: Annotated[Name, Holds.MODEL]
    overrides: Annotated[Fields, Holds.ARGUMENTS | Holds.MODEL | Holds.SECRETS] = {}


class Model(Section):
    """`model`: which model trains, and how it is computed."""

    name: Annotated[Name, Holds.MODEL]
    revision: Name | None = None
    dtype: Dtype = "float32"
    remat: bool | None = None
    lora: Lora | None = None
    maxtext: MaxText | None = None

    @property
    def source(self) -> str:
        """The name, with `@revision` if there is one."""
        return f"{self.name}@{self.revision}" if self.revision else self.name


class Mesh(Section):
    """`mesh`: how the trained model is split over its devices."""

    fsdp: Count | None = None
    tp: Count = 1


class Data(Section):
    """`data`: the tasks, and how they become prompts."""

    path: Annotated[Name, Holds.DATA]
    split: Name = "train"
    subset: Name | None = None
    prompt_column: Name | None = None
    answer_column: Name | None = None
    task_ids: Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)] | None = None
    system_prompt: str | None = None
    chat_template: bool = True
    template_kwargs: Fields = {}
    shuffle: bool = True
    task_hook: Code = None
    task_hook_args: Arguments = {}
    history_size: Count = 1024


class Reward(Section):
    """An item of `rewards`. A bare name stands for its `function`."""

    function: Annotated[Name, Holds.CODE]
    weight: Number = 1.0
    args: Arguments = {}
    name: Name | None = None
    style: Literal["text", "trl", "verl"] = "text"

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"function": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        """Its name in metrics and messages."""
        return self.name or self.function.rpartition(":")[2]


class Rollout(Section):
    """`rollout`: the sampler and its token limits."""

    engine: Literal["jax", "vllm"] = "jax"
    temperature: Positive = 1.0
    max_prompt_tokens: Count = 256
    max_completion_tokens: Count = 768
    max_concurrent: Count = 64
    chips: Count | None = None
    tp: Count | None = None
    hbm_fraction: Fraction = 0.8
    fused_decode: bool = True
    stop: Annotated[tuple[Name, ...], BeforeValidator(_listed)] = ()
    regex: Name | None = None
    json_schema: Fields | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_truncation(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        if value.get("top_k") not in (None, 0, -1) or value.get("top_p") not in (None, 1):
            raise ValueError(f"{TRUNCATED_SAMPLING} Use eval.top_k and eval.top_p.")
        return {key: item for key, item in value.items() if key not in ("top_k", "top_p")}

    @model_validator(mode="after")
    def _one_grammar(self) -> Self:
        if self.regex and self.json_schema is not None:
            raise ValueError("set rollout.regex or rollout.json_schema, not both")
        return self

    @property
    def constrained(self) -> bool:
        """Whether every reply must follow a grammar."""
        return bool(self.regex) or self.json_schema is not None

    @property
    def total_tokens(self) -> int:
        """The most tokens that one episode can have, its prompt included."""
        return self.max_prompt_tokens + self.max_completion_tokens


class Episodes(Section):
    """`episode`: the environment or agent of multi-turn episodes."""

    environment: Code = None
    args: Annotated[Fields, Holds.ARGUMENTS | Holds.CODE | Holds.SECRETS] = {}
    parser: Code = None
    max_turns: Count | None = None
    agent: Code = None
    command: Annotated[Words | None, Holds.COMMAND | Holds.SECRETS] = None
    max_turn_tokens: Count | None = None
    max_concurrent: Count = 256
    lockstep: bool = False
    timeout: Positive = 300.0
    max_failed_fraction: Annotated[Weight, Field(lt=1)] = 0.25
    health_check: Code = None

    @model_validator(mode="after")
    def _one_player(self) -> Self:
        if sum(player is not None for player in (self.environment, self.agent, self.command)) > 1:
            raise ValueError("set only one of episode.environment, episode.agent and episode.command")
        for key in ("args", "parser", "max_turns"):
            if getattr(self, key) and not self.environment:
                raise ValueError(f"episode.{key} needs episode.environment")
        if self.max_turn_tokens and not self.played:
            raise ValueError("episode.max_turn_tokens needs episode.environment, episode.agent or episode.command")
        return self

    @property
    def played(self) -> bool:
        """Whether an environment or an agent plays the episodes. If not, each is one completion."""
        return bool(self.environment or self.agent or self.command)


class RL(Section):
    """`rl`: advantages and the loss."""

    loss: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "dapo"
    averaging: Literal["token", "episode", "prompt", "constant"] | None = None
    num_generations: Annotated[int, Field(ge=2)] = 8
    num_iterations: Count = 1
    dynamic_sampling: bool = False
    dynamic_sampling_reward: Name | None = None
    max_draw_factor: Count = 8
    advantage_scale: Literal["group", "batch", "none"] | None = None
    baseline: Literal["mean", "leave_one_out"] = "mean"
    normalize_each_reward: bool = False
    clip_low: Fraction = 0.2
    clip_high: Positive = 0.2
    cispo_cap: Annotated[Number, Field(ge=1)] = 5.0
    kl_weight: Weight = 0.0
    importance_cap: Annotated[Number, Field(ge=1)] | None = 2.0
    mask_truncated: bool = False
    max_logprob_gap: Positive | None = None


class Train(Section):
    """`train`: the length of the run, the batch and the optimiser."""

    steps: Count = 100
    epochs: Positive | None = None
    prompts_per_step: Count = 8
    minibatches: Count = 1
    learning_rate: Weight = 1e-6
    warmup_steps: Whole = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    schedule_steps: Count | None = None
    final_learning_rate: Weight = 0.0
    adam_beta1: Decay = 0.9
    adam_beta2: Decay = 0.99
    adam_epsilon: Positive = 1e-8
    weight_decay: Weight = 0.0
    max_grad_norm: Positive | None = 1.0
    row_tokens: Annotated[Count, Field(multiple_of=PACK_MULTIPLE)] | None = None

    @field_serializer("steps")
    def _unset_beside_epochs(self, steps: int) -> int | None:
        return None if self.epochs else steps

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("set train.steps or train.epochs, not both")
        if self.final_learning_rate > self.learning_rate and self.schedule != "constant":
            raise ValueError("train.final_learning_rate exceeds train.learning_rate, from which it comes down")
        return self


class Eval(Section):
    """`eval`: the held-out tasks, and how they are sampled."""

    path: Annotated[Name | None, Holds.DATA] = None
    split: Name = "test"
    subset: Name | None = None
    holdout: Count | None = None
    max_tasks: Count | None = None
    every: Count | None = None
    samples: Count = 4
    temperature: Weight | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    pass_reward: Number | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path and self.holdout:
            raise ValueError("set eval.path or eval.holdout, not both")
        if self.every and not (self.path or self.holdout):
            raise ValueError("eval.every needs tasks: set eval.path or eval.holdout")
        return self


class Run(Section):
    """`run`: where the run is stored, and what it logs."""

    dir: Name
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    checkpoint_every: Whole = 50
    keep_checkpoints: Count = 2
    reward_timeout: Positive | None = 300.0
    stall_timeout: Positive | None = 1800.0
    logged_groups: Whole = 2
    tensorboard: bool = True
    wandb_project: Name | None = None
    profile_steps: Annotated[tuple[Count, ...], BeforeValidator(_listed)] = ()

    @model_validator(mode="before")
    @classmethod
    def _unlimited_rewards_stay_so(cls, value: object) -> object:
        """Whoever lifts the rewards' limit gets no other in its place, unless they ask for one."""
        if isinstance(value, dict) and "reward_timeout" in value and value["reward_timeout"] is None:
            return {"stall_timeout": None} | value
        return value


class Config(Section):
    """All of a run's settings."""

    model: Model
    mesh: Mesh = Mesh()
    data: Data
    rewards: Annotated[tuple[Reward, ...], BeforeValidator(_listed)] = ()
    rollout: Rollout = Rollout()
    episode: Episodes = Episodes()
    rl: RL = RL()
    train: Train = Train()
    eval: Eval = Eval()
    run: Run

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not (self.rewards or self.episode.environment or self.episode.agent):
            raise ValueError("rewards is required: list at least one reward function")
        if (self.episode.max_turn_tokens or 0) > self.rollout.max_completion_tokens:
            raise ValueError(
                f"episode.max_turn_tokens ({self.episode.max_turn_tokens}) exceeds rollout.max_completion_tokens "
                f"({self.rollout.max_completion_tokens}), which is the total for all turns"
            )
        if self.model.maxtext and (self.rollout.engine != "vllm" or self.model.lora):
            raise ValueError("model.maxtext needs rollout.engine=vllm, and does not support model.lora")
        if self.model.maxtext and (self.episode.agent or self.episode.command):
            raise ValueError("model.maxtext cannot train an agent, whose branches need prefix-tree packing")
        if self.data.task_hook == SELF_VERIFICATION and self.episode.played:
            raise ValueError("self_verification judges single-turn tasks, so it cannot go with an environment or agent")
        if self.data.task_hook_args and not self.data.task_hook:
            raise ValueError("data.task_hook_args needs data.task_hook")
        if self.train.minibatches > self.train.prompts_per_step:
            raise ValueError(
                f"train.minibatches ({self.train.minibatches}) exceeds train.prompts_per_step "
                f"({self.train.prompts_per_step}), and each mini-batch needs a whole group"
            )
        return self

    @property
    def most_draws(self) -> int:
        """The most tasks that one step can draw."""
        return self.train.prompts_per_step * (self.rl.max_draw_factor if self.rl.dynamic_sampling else 1)

    @property
    def sampler_tp(self) -> int:
        """The sampler's tensor shards."""
        return self.rollout.tp or self.mesh.tp

    @property
    def min_devices(self) -> int:
        """The fewest devices that the two meshes need, which is how many a CPU simulates."""
        actor = (self.mesh.fsdp or 1) * self.mesh.tp
        return actor + self.rollout.chips if self.rollout.chips else math.lcm(actor, self.sampler_tp)

    def device_split(self, devices: int) -> tuple[int, int]:
        """How many of the devices the actor and the sampler each use."""
        fsdp, tp, chips = self.mesh.fsdp, self.mesh.tp, self.rollout.chips or 0
        actor = devices - chips
        if actor < 1 or actor % tp or fsdp not in (None, actor // tp):
            aside = f", less the {chips} of rollout.chips" if chips else ""
            cure = " mesh.fsdp=null takes what mesh.tp leaves." if fsdp else ""
            raise InputError(
                f"mesh.fsdp x mesh.tp ({fsdp or 'auto'} x {tp}) must equal the {devices} devices{aside}.{cure}"
            )
        if (chips or actor) % self.sampler_tp:
            raise InputError(f"rollout.tp ({self.sampler_tp}) must divide the sampler's {chips or actor} devices.")
        return actor, chips or actor
