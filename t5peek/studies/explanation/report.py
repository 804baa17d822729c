"""The report of `python -m t5peek.explain`."""

import pandas as pd

from t5peek.nn.sublayers import HEADS
from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import format_interval_column
from t5peek.studies.explanation.findings import METHOD_TITLES, format_component, select_outputs
from t5peek.studies.explanation.study import ExplanationResult
from t5peek.studies.explanation.tables import COMPONENT_COLUMNS, TOKEN_MEASURES

_MAX_LISTED_COMPONENTS = 8
_MAX_LISTED_QUESTIONS = 200
_MAX_SHOWN_QUESTIONS = 5
_TABLE_NAMES = (
    *("questions", "predictions", "logit_attribution", "key_attribution", "cross_attribution"),
    *("token_attribution", "role_attribution", "neurons", "patching"),
)
_METHOD_TEXTS = {
    "activation": "The corrupted question runs with one component's value from the clean run. 0% is the corrupted "
    "run's metric, and 100% the clean run's.",
    "attribution": "The first-order estimate of activation patching. It is unreliable for large effects, such as "
    "those of the residual stream.",
    "path": "A sender's change reaches only the receivers, directly. All that follows the receivers is recomputed.",
}


def build_report(result: ExplanationResult) -> ReportContent:
    """Returns the finding, tables and figures of `result`."""
    questions = result.questions
    is_single = len(questions) == 1
    methods = result.patching["method"].unique().tolist()
    figure_names = ["logit_attribution", "cross_attribution", "token_attribution"]
    figures = {name: result.plot(name) for name in figure_names}
    for method in methods:
        sheet = figures[f"{method}_patching"] = result.plot(f"{method}_patching")
        if not is_single:
            sheet.sample = f"{questions['is_patched'].sum():,} patched of {len(questions):,} questions"

    strongest = _select_strongest(result.key_attribution, "attribution")
    overview = _format_components(strongest, "attribution", "Share of the logit", digits=".2f")
    cross_text = "Each cross-attention head's share, split by the input token that it reads. The encoder has mixed "
    cross_text += "the tokens by then, so a token can carry another's information."
    sections = [
        _build_prediction_section(result.predictions) if is_single else _build_question_section(questions),
        Section("Direct logit attribution", _describe_logit(questions), "logit_attribution", overview),
        Section("Through cross-attention to the input", cross_text, "cross_attribution"),
        _build_token_section(result),
        _build_neuron_section(result.neurons),
        _build_attention_section(result),
        *(_build_patching_section(result, method) for method in methods),
    ]
    tables = {f"{name}.csv": getattr(result, name) for name in _TABLE_NAMES}
    first = questions.iloc[0]
    return ReportContent(
        finding=result.finding,
        headline=strongest,
        overview=overview,
        tables={name: table for name, table in tables.items() if not table.empty},
        figures=figures,
        sections=sections,
        sample=f"one question, {first['question']!r:.200}" if is_single else f"{len(questions):,} questions",
    )


def _select_strongest(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    return rows.loc[rows[column].abs().nlargest(_MAX_LISTED_COMPONENTS).index]


def _format_components(
    rows: pd.DataFrame, column: str, title: str, scale: float = 1, digits: str = ".1f"
) -> pd.DataFrame:
    names = [format_component(row) for _, row in rows[COMPONENT_COLUMNS].iterrows()]
    return pd.DataFrame({"Component": names, title: format_interval_column(rows, column, scale=scale, digits=digits)})


def _describe_metric(questions: pd.DataFrame) -> str:
    has_contrast = questions["contrast"].notna().any()
    suffix = ", minus that of the contrast" if has_contrast else ""
    return f"The metric is the answer's log-probability{suffix}."


def _describe_logit(questions: pd.DataFrame) -> str:
    first = questions.iloc[0]
    if len(questions) == 1:
        text = f"The key token is {first['key_token']!r}, at position {first['key_position']}."
    else:
        text = "Each question counts once, at its key token."
    if questions["contrast_token"].notna().any():
        text += " The logit of the contrast's key token is subtracted from its logit."
    total = questions["key_logit"].mean()
    return f"{text} The shares of the embedding, the heads and the feed-forward sublayers add up to {total:.2f}."


def _build_prediction_section(predictions: pd.DataFrame) -> Section:
    rows = [
        {
            "Position": position,
            "Answer token": group["answer_token"].iloc[0],
            "Probability": f"{group['answer_probability'].iloc[0]:.3g}",
            "Likeliest tokens": ", ".join(group["token"] + group["probability"].map(" ({:.2g})".format)),
        }
        for position, group in predictions.groupby("position")
    ]
    return Section("Top predictions", "Each position is given the answer's earlier tokens.", table=pd.DataFrame(rows))


def _build_question_section(questions: pd.DataFrame) -> Section:
    columns = ["question", "prediction", "answer", "key_token", "metric", "corrupted_question", "contrast"]
    listed = questions.head(_MAX_LISTED_QUESTIONS)[columns].dropna(axis=1, how="all").round(2)
    text = f"The first {len(listed):,} of {len(questions):,}." if len(listed) < len(questions) else ""
    return Section("The questions", text, table=listed.rename(columns=lambda name: name.replace("_", " ").capitalize()))


def _build_token_section(result: ExplanationResult) -> Section:
    questions = result.questions
    change = (questions["metric"] - questions["baseline_metric"]).mean()
    text = f"{_describe_metric(questions)} Integrated gradients add up to its difference from a question of padding "
    if len(questions) == 1:
        text += f"tokens, {change:.2f}, with an error of {questions['integration_error'].iloc[0]:.2g}."
        views = [result.show_tokens(0, measure) for measure in TOKEN_MEASURES]
    else:
        views = [result.show_tokens(example) for example in questions["example"].head(_MAX_SHOWN_QUESTIONS)]
        max_error = questions["integration_error"].abs().max()
        text += (
            f"tokens, on average {change:.2f}, with errors of at most {max_error:.2g}. "
            f"The figure sums the tokens of each role. The first {len(views)} questions follow it."
        )
    return Section("Token attribution", text, "token_attribution", views=views)


def _build_neuron_section(neurons: pd.DataFrame) -> Section:
    if neurons.empty:
        return Section("Top neurons", "No neuron of the decoder contributes to the key token's logit.")
    table = neurons[["layer", "neuron"]].rename(columns=str.capitalize)
    table["Share of the logit"] = format_interval_column(neurons, "attribution", digits=".2f")
    table["Activation"] = format_interval_column(neurons, "activation", digits=".3g")
    table["Promoted tokens"] = neurons["promoted_tokens"]
    text = "The decoder's neurons that add most to the key token's logit, and the tokens whose logits each raises most."
    return Section("Top neurons", text, table=table)


def _build_attention_section(result: ExplanationResult) -> Section:
    text = f"For {result.questions['question'][0]!r:.200}."
    titles = {attention.title for attention in result.attention.maps} if result.attention else set()
    if len(titles) < len(HEADS.sublayers):
        text += " Kinds of attention that are too large for a page are left out; model.run_with_cache has them."
    return Section("Attention patterns", text, views=[result.attention] if result.attention else [])


def _build_patching_section(result: ExplanationResult, method: str) -> Section:
    outputs = select_outputs(result.patching)
    tables = []
    for receiver, rows in outputs[outputs["method"] == method].groupby("receiver", sort=False):
        table = _format_components(_select_strongest(rows, "recovered"), "recovered", "Recovered (%)", scale=100)
        tables.append(table.assign(Receiver=receiver) if receiver else table)
    text = _METHOD_TEXTS[method]
    if method == "activation" and len(result.questions) == 1:
        question = result.questions.iloc[0]
        text += (
            f" On {question['corrupted_question']!r} it is {question['corrupted_metric']:.2f}, and on the clean "
            f"question {question['metric']:.2f}."
        )
    if method == "attribution" and (outputs["method"] == "activation").any():
        exact, estimated = (outputs[outputs["method"] == name]["recovered"] for name in ("activation", method))
        correlation = exact.reset_index(drop=True).corr(estimated.reset_index(drop=True))
        text += f" Over heads and feed-forward sublayers, its correlation with the exact values is {correlation:.2f}."
    return Section(METHOD_TITLES[method], text, f"{method}_patching", pd.concat(tables))
