"""The strategies that `--strategy` and `--prototypes` can name."""

from bigfkc.engine.plan import Plan
from bigfkc.engine.strategies.approx import Approx
from bigfkc.engine.strategies.base import Strategy
from bigfkc.engine.strategies.lloyd import Lloyd
from bigfkc.engine.strategies.online import Online, OnlineMedoids
from bigfkc.engine.strategies.sample_and_extend import Exact, SampleAndExtend
from bigfkc.engine.strategies.single_pass import SinglePass, SinglePassMedoids
from bigfkc.errors import unknown_name
from bigfkc.protocol import Core, Quantising

STRATEGIES: tuple[Strategy, ...] = (
    Exact(),
    SampleAndExtend(),
    SinglePass(),
    SinglePassMedoids(),
    Online(),
    OnlineMedoids(),
    Approx(),
    Lloyd(),
)
STRATEGY_OPTIONS = tuple(dict.fromkeys(name for strategy in STRATEGIES for name in strategy.options))


def find_strategy(name: str, prototypes: str) -> Strategy:
    """Return the strategy of this name. `prototypes` only matters where two strategies share the name."""
    named = [strategy for strategy in STRATEGIES if strategy.name == name]
    if not named:
        raise unknown_name("--strategy", name, ["auto", *(strategy.name for strategy in STRATEGIES)])
    return next((strategy for strategy in named if strategy.prototypes == prototypes), named[0])


def get_strategy(plan: Plan) -> Strategy:
    return find_strategy(plan.strategy, plan.prototypes)


def choose_auto_strategy(n_rows: int, sample_size: int, core: Core) -> tuple[Strategy, str]:
    """Return the strategy that `--strategy auto` stands for, and the reason for it."""
    if core.takes_dissimilarities:
        return Exact(), "a precomputed matrix cannot be sampled"
    if isinstance(core, Quantising):
        return Lloyd(), "many clusters, or balanced ones, are compact and are learned from every row"
    if n_rows <= sample_size:
        return Exact(), f"all {n_rows:,} rows fit in a sample of {sample_size:,}"
    return SampleAndExtend(), f"{n_rows:,} rows are more than a sample of {sample_size:,}"
