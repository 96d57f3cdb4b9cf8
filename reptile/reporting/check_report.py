"""The result of `check`, as a text summary and as an HTML report."""

from collections.abc import Iterator, Sequence

from reptile.inference.check import CheckResult
from reptile.reporting.rendering import render_template

_MAX_LINES_PER_SECTION = 10
_LOW_ACCURACY = 0.7  # classes below it are highlighted in the report


def format_check_summary(result: CheckResult) -> Iterator[str]:
    """Format the result of `check` for a terminal.

    Args:
        result: The result to summarize.

    Yields:
        Lines of text: the accuracy, then the first entries of each list. Names are not escaped.
    """
    lower_bound, upper_bound = result.interval
    interval = f"95% interval {lower_bound:.1%} to {upper_bound:.1%}"
    scored_classes = [metrics for metrics in result.classes if metrics.accuracy is not None]
    fine_tuning = "fine-tuned" if result.adapted else "not fine-tuned"
    yield f"Accuracy: {result.accuracy:.1%} over {len(scored_classes):,} classes ({interval})"
    yield f"  {result.scored:,} examples, {result.protocol}, {fine_tuning}"

    class_lines = [
        f"{metrics.accuracy:4.0%} of {metrics.scored:,}  {metrics.label}"
        for metrics in sorted(scored_classes, key=lambda metrics: metrics.accuracy or 0)
        if metrics.accuracy != 1
    ]
    pair_lines = [
        f"{pair.mistakes:,} of {pair.out_of:,}  {pair.labels[0]} and {pair.labels[1]}"
        for pair in result.confusions
    ]
    issue_lines = [f"{issue.path} {issue}" for issue in result.suspects]
    yield from _format_section("Least accurate classes", class_lines)
    yield from _format_section("Most confused classes", pair_lines)
    yield from _format_section("Examples to review", issue_lines)


def render_check_report(result: CheckResult, title: str) -> bytes:
    """Render the result of `check`, with its images.

    Args:
        result: The result to show.
        title: The page's heading.

    Returns:
        A self-contained HTML page.
    """
    return render_template(
        "check_report.html", result=result, title=title, low_accuracy=_LOW_ACCURACY
    )


def _format_section(title: str, lines: Sequence[str]) -> Iterator[str]:
    if not lines:
        return
    yield ""
    yield f"{title}:"
    for line in lines[:_MAX_LINES_PER_SECTION]:
        yield f"  {line}"
    hidden_count = len(lines) - _MAX_LINES_PER_SECTION
    if hidden_count > 0:
        yield f"  and {hidden_count:,} more, listed by --json and --report"
