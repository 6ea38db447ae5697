"""The comparison as one HTML page. It has no script and fetches nothing."""

import html
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from balanced.report import charts
from balanced.report.findings import VIRTUAL, hardware, memory_source, omitted_defaults, some, warnings
from balanced.report.rows import Row, memory_unit
from balanced.report.runs import reason
from balanced.report.table import columns, problems
from balanced.report.terminal import printable
from balanced.report.verdicts import Verdict, verdicts

_STYLE = """
body { margin: 0; background: #f1f5f9; color: #1e293b; font: 15px/1.45 system-ui, sans-serif; }
main { max-width: 1240px; margin: 0 auto; padding: 24px; }
h1 { font-size: 26px; margin: 0; }
h2 { font-size: 17px; margin: 0 0 10px; }
h1, p, li, summary, .card { overflow-wrap: anywhere; }
p { margin: 4px 0 0; }
section, .card { background: #fff; border: 1px solid #e2e8f0; border-radius: 10px; padding: 16px 20px; }
section, .cards { margin-top: 14px; }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(210px, 1fr)); gap: 14px; }
.card { max-height: 22em; overflow-y: auto; }
.card div + div { margin-top: 10px; }
.card b { display: block; font-size: 26px; }
.note, .card span, th { color: #5b6b82; font-size: 13px; }
.warnings { background: #fffbeb; border-color: #f59e0b; }
ul { margin: 0; padding-left: 20px; }
.wide { overflow-x: auto; }
.wide > svg { width: 100%; min-width: 820px; height: auto; display: block; }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 6px 8px; text-align: left; border-bottom: 1px solid #e8edf3; }
td:first-child { overflow-wrap: anywhere; min-width: 14em; font-weight: 600; }
#results td:last-child { word-spacing: .4em; min-width: 11.5em; }
.number { text-align: right; }
.number span { white-space: nowrap; }
.failed, .damaged, .diverged { color: #b91c1c; }
.interrupted { color: #b45309; }
.first { color: #c2410c; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; color: #1e293b; background: #f8fafc; padding: 10px; }
summary { cursor: pointer; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; max-height: 9em; overflow-y: auto; font-size: 13px; }
.legend span { cursor: default; }
.legend span:hover { text-decoration: underline; }
#curves:has(.legend span:hover) [id^=curve] { opacity: .08; }
"""


def _text(text: object) -> str:
    return html.escape(printable(str(text)))


def _section(name: str, title: str, body: str, note: str = "") -> str:
    heading, note = f"<h2>{title}</h2>" * bool(title), f'<p class="note">{note}</p>' * bool(note)
    return f'<section id="{name}" class="{name}">{heading}{body}{note}</section>'


def _header(rows: Sequence[Row], title: str) -> str:
    runs = [run for row in rows for run in row.runs]
    outcomes = Counter("diverged" if run.divergence else run.status for run in runs)
    facts = [", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())]
    for key in "model", "data", "trainer.batch_size":
        if len(values := {run.settings[key] for run in runs if key in run.settings}) == 1:
            facts.append(f"{key.removeprefix('trainer.')}={values.pop()}")
    measured = [row for row in rows if row.peaks]
    if measured:
        facts.append("on " + some(list(dict.fromkeys(map(hardware, measured)))))
        facts.append("memory from " + " and ".join(dict.fromkeys(map(memory_source, measured))))
    virtual = f'<p class="note">{VIRTUAL}</p>' * any(run.summary["virtual"] for run in runs)
    return f"<h1>{_text(title)}</h1><p>{_text(' · '.join(facts))}</p>{virtual}"


def _verdict(verdict: Verdict) -> str:
    title, figure, detail = map(_text, (verdict.title + verdict.qualifier, verdict.figure, verdict.detail))
    return f"<div><span>{title}</span><b>{figure}</b>{detail}</div>"


def _cards(rows: Sequence[Row]) -> str:
    """A card for each question, with a verdict for each group of rows that may be compared."""
    kinds = groupby(verdicts(rows), lambda verdict: verdict.title)
    cards = "".join(f'<div class="card">{"".join(map(_verdict, same))}</div>' for _, same in kinds)
    return f'<div class="cards">{cards}</div>' * bool(cards)


def _look(row: Row) -> str:
    return row.first.status + " diverged" * row.diverged


def _cell(look: str, content: object) -> str:
    """In a tight table a figure may break before its spread, and nowhere else."""
    text = _text(content)
    return f"<td{look}><span>{text.replace(' ±', '</span> <span>±')}</span></td>" if look else f"<td>{text}</td>"


def _table(heads: Sequence[tuple[str, bool]], lines: Sequence[tuple[str, Sequence[object]]]) -> str:
    """`heads` are titles, and whether the column holds numbers. Each of `lines` has a status and its cells."""
    looks = [' class="number"' * numeric for _, numeric in heads]
    head = "".join(f"<th{look}>{_text(title)}</th>" for look, (title, _) in zip(looks, heads, strict=True))
    body = "\n".join(
        f'<tr class="{status}">' + "".join(_cell(look, cell) for look, cell in zip(looks, cells, strict=True)) + "</tr>"
        for status, cells in lines
    )
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _results(rows: Sequence[Row]) -> str:
    found = columns(rows)
    lines = [(_look(row), [column.cells[i] for column in found]) for i, row in enumerate(rows)]
    notes = ["Results are on the validation data."]
    if any(row.imbalance for row in rows):
        notes.append("Imbalance is the largest peak over the mean peak.")
    if any(len(row.seeds) > 1 for row in rows):
        notes.append("± is the standard deviation over seeds.")
    if any(row.first.has_patience for row in rows):
        notes.append("Columns marked best are from the evaluation that best.pt holds; the others, from the last.")
    if any(row.single for row in rows):
        notes.append("The difference from single is taken seed by seed; pt is percentage points.")
    elif not any(row.first.is_single for row in rows):
        notes.append("Add parallel=single to see each row's difference from one device.")
    notes.append(_text(omitted_defaults(rows)))
    return _section("results", "", _table([(column.title, column.numeric) for column in found], lines), " ".join(notes))


def _overview(rows: Sequence[Row]) -> str:
    if not (finished := [row for row in rows if row.finished]):
        return ""
    note = 'A bar for each device, with <b class="first">device 0</b> on top.'
    note += " Dots are seeds; the diamond and its line are their mean and spread." * any(r.seeds[1:] for r in rows)
    return _section("overview", "", f'<div class="wide">{charts.overview(finished, memory_unit(rows))}</div>', note)


def _problems(rows: Sequence[Row]) -> str:
    items = [
        f'<details class="{_look(row)}"><summary><b>{_text(row.label)}</b> ({row.outcome}): '
        f"{_text(reason(problem))}</summary><pre>{_text(row.first.folder)}\n{html.escape(problem)}</pre></details>"
        for row, problem in problems(rows).items()
    ]
    return _section("problems", "Runs that diverged or did not finish", "".join(items)) if items else ""


def _curves(rows: Sequence[Row]) -> str:
    rows = [row for row in rows if any(any(run.curves.values()) for run in row.runs)]
    if (chart := charts.curves(rows)) is None:
        return ""
    keys, rules = [], []
    for i, row in enumerate(rows):
        colour, dashes = charts.stroke(i)
        pattern = " ".join(str(2 * length) for length in dashes) or "none"
        line = f'<path d="M0 5H34" stroke="{colour}" stroke-width="2.5" stroke-dasharray="{pattern}"/>'
        name = row.label if row.sound else f"{row.label} ({row.outcome})"
        keys.append(f'<span id="key{i}"><svg width="34" height="10">{line}</svg> {_text(name)}</span>')
        rules.append(f'#curves:has(#key{i}:hover) [id$="-row{i}"] {{ opacity: 1; }}')
    body = f'<style>{"".join(rules)}</style><div class="legend">{"".join(keys)}</div><div class="wide">{chart}</div>'
    note = "Runs that agree lie on one another: point at a name to see its curves alone."
    note += " A line is the mean over seeds, and a band their range." * any(row.seeds[1:] for row in rows)
    if any(len({run.summary["steps"] for run in row.runs}) > 1 for row in rows):
        note += " It ends where its first seed stopped."
    return _section("curves", "Curves", body, f"{note} Long curves are averaged over neighbouring steps.")


def _folders(rows: Sequence[Row]) -> str:
    heads = [("folder", False), ("row", False), ("status", False), ("seed", True), ("steps", True)]
    lines = [
        (
            _look(row),
            ["-" if c is None else c for c in (run.name, row.label, row.outcome, run.seed, run.summary["steps"])],
        )
        for row in rows
        for run in row.runs
    ]
    return _section("folders", "Folders", _table(heads, lines))


def page(rows: Sequence[Row], title: str) -> str:
    """The whole HTML document."""
    cautions = "".join(f"<li>{_text(warning)}</li>" for warning in warnings(rows))
    parts = [
        _header(rows, title),
        _section("warnings", "Warnings", f"<ul>{cautions}</ul>") if cautions else "",
        *(part(rows) for part in (_cards, _results, _problems, _overview, _curves, _folders)),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{_text(title)}</title><style>{_STYLE}</style></head>\n<body><main>\n"
        + "\n".join(parts)
        + "\n</main></body></html>\n"
    )
