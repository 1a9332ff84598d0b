"""A layer's configuration: the knobs of its gated product, and those of its down product under a prefix."""

from workbench.core import Config, Space

DOWN = "down_"


def paired(gated: Space, down: Space) -> Space:
    """The products' times add up, so each is varied alone, beside the other's default."""
    firsts, seconds = list(gated), list(down)
    pairs = {(first, 0) for first in range(len(firsts))} | {(0, second) for second in range(len(seconds))}
    return Space.of(
        {**firsts[first], **{DOWN + knob: value for knob, value in seconds[second].items()}}
        for first, second in sorted(pairs, key=lambda pair: (sum(pair), pair))
    )


def of_products(config: Config) -> tuple[Config, Config]:
    down = {knob.removeprefix(DOWN): value for knob, value in config.items() if knob.startswith(DOWN)}
    return Config({knob: value for knob, value in config.items() if not knob.startswith(DOWN)}), Config(down)
