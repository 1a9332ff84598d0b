"""Drives an explorer from Python."""

import plotly.graph_objects as go


def press(explorer, button=None):
    explorer.run_now(button)
    return explorer


def figure(chart):
    """plotly checks every name and value on the way."""
    return go.Figure(chart.figure)


def title(explorer):
    return figure(explorer.chart).layout.title.text


def reason(explorer):
    """Why its chart is empty."""
    return explorer.chart.figure["empty"]


def error(explorer):
    return explorer.bar.error.value


def answer_with(explorer, trials):
    """As if a run had given these trials."""
    explorer.start(lambda job: job.report(answer=trials))
    explorer.wait()
