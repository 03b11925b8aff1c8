"""A value in a study file, an override or a site file arrives as written, or is refused by name."""

import math
import random
import string
from collections import Counter

import pytest

import sweep
from sweep.commands.launch_checks import check_study
from sweep.planning.nested_values import decode_keys

REFUSED = object()
"""The expected value of a spelling that has two plausible readings."""

STAGE = "stages:\n  fit:\n    run: stages:echo\n"
POSITIONS = {
    "block": (f"{STAGE}    params:\n      x: VALUE\n      y: 1\n", []),
    "flow": (f"{STAGE}    params: {{x: VALUE, y: 1}}\n", []),
    "variant": (f"{STAGE}    variants: {{m: {{a: {{params: {{y: 1, x: VALUE}}}}}}}}\n", []),
    "grid": (
        f"{STAGE}    params: {{y: 1}}\n    space:\n      x:\n        grid:\n        - VALUE",
        [],
    ),
    "override": (f"{STAGE}    params: {{x: 0, y: 1}}\n", ["stages.fit.params.x=VALUE"]),
    "short": (f"{STAGE}    params: {{x: 0, y: 1}}\n", ["fit.x=VALUE"]),
    "mapping": (f"{STAGE}    params: {{x: 0}}\n", ["stages.fit.params={x: VALUE, y: 1}"]),
}


@pytest.fixture(autouse=True)
def stage_module(workspace):
    workspace.write("stages.py", "def echo(trial):\n    return {'seen': repr(trial.params)}")


def load_text(workspace, text, *overrides):
    (workspace.directory / "study.yaml").write_text(text)
    return sweep.load_study("study.yaml", overrides)


def list_params(study):
    """Return the parameters that the job of each trial of the stage `fit` receives."""
    sweeps = check_study(study).plan.stages["fit"].sweeps
    return [decode_keys(point.command_params) for each in sweeps for point in each.points]


def draw_spelling(rng):
    """Return how somebody may type a value, the value, and whether a refusal is acceptable."""
    integer, fraction = rng.randrange(1000, 10**7), round(rng.uniform(0.001, 9), 3)
    word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(5, 9)))
    digits = "".join(rng.choices(string.digits, k=3))
    punctuation = rng.choice("!#%&*,-:;<>?@[]^`{|}~()=/.")
    symbols = rng.choice([punctuation + word, f"{word}{punctuation}x", punctuation * 2 + word])
    clear = [
        (str(integer), integer),
        (f"{integer:_}", integer),
        (f"\N{MINUS SIGN}{integer}", -integer),
        (f"\N{EN DASH}{fraction}", -fraction),
        (f"+{fraction}", fraction),
        (f"{fraction}e-4", float(f"{fraction}e-4")),
        (f"{integer % 9 + 1}E3", (integer % 9 + 1) * 1e3),
        *[("true", True), ("False", False), ("null", None), ("~", None), ("-.inf", -math.inf)],
        *[(text, text) for text in (word, "none", "y", "4:00:00", "2024-01-15", "1.2.3", "10k")],
        (f"/{word}/{digits}.txt", f"/{word}/{digits}.txt"),
        (f"[{integer},{fraction}]", [integer, fraction]),
        (f"{{{word}: [{integer}, null]}}", {word: [integer, None]}),
        (f"{word}\N{NO-BREAK SPACE}x", f"{word} x"),
        ("\N{WOMAN}\u200d\N{ARTIST PALETTE}",) * 2,
        (f"!!str {integer}", str(integer)),
        (f"!!float {integer}", float(integer)),
    ]
    ambiguous = [
        *(f"{integer:,}".replace(",", separator) for separator in ", '\N{NO-BREAK SPACE}"),
        *(f"{integer % 999 + 1}.{digits}.000", f"{integer % 9},{digits}", f"0{digits}", "0x1F"),
        *("2024_01_15", f"{digits}e{integer % 1000:03}", "1e999", "1e-999", "9" * 120, "(3, 3)"),
        *("yes", "No", "ON", "off", "None", "inf", "-Infinity", "nan", "{64, 32}", "1; 2"),
        *("[0,5, 0,9]", "[1,500, 2,500]", "[10,000]", "[1 2 3]", "[en, no]", "[(1, 2), (3, 4)]"),
        *(f"#{word}", f"{word} #3", f"&{word}", f"\u201c{word}\u201d", f"{integer}\u200b"),
    ]
    text = rng.choice(ambiguous)
    quoted = text.replace("'", "''")
    return rng.choice(
        [
            (*rng.choice(clear), False),
            (text, REFUSED, True),
            (f"'{quoted}'", text, False),
            (symbols, symbols, True),
        ]
    )


def test_random_value_arrives_as_written_or_is_refused(workspace):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(700):
        text, expected, may_be_refused = draw_spelling(rng)
        template, overrides = POSITIONS[position := rng.choice(list(POSITIONS))]
        overrides = [override.replace("VALUE", text) for override in overrides]
        try:
            (params,) = list_params(
                load_text(workspace, template.replace("VALUE", text), *overrides)
            )
        except sweep.StudyError as error:
            params, message = None, str(error)
        outcomes[params is None] += 1
        if params is None:
            assert may_be_refused, message
            assert message.startswith("override " if overrides else "study.yaml:"), message
        else:
            params.pop("m", None)
            actual = repr(dict(sorted(params.items())))
            assert actual == repr({"x": expected, "y": 1}), (position, text)
    assert min(outcomes[True], outcomes[False]) > 150


def test_trial_receives_quoted_identifiers_and_replaced_list_item(workspace, monkeypatch):
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda _: "")
    text = f"{STAGE}    params: {{language: 'no', layers: [64, 64], subject: 1}}"
    study = load_text(workspace, text, "fit.layers.0=32", 'fit.subject="007"')
    (seen,) = sweep.run(study, workspace.out, quiet=True).trials.seen
    assert seen == repr({"language": "no", "layers": [32, 64], "subject": "007"})


def test_printed_study_reads_back_equal(workspace):
    texts = [
        "1e-4",
        "no",
        "007",
        "10,000",
        "None",
        "inf",
        "a,",
        "1 2",
        "\u201ca",
        "a\u200b",
        "",
        "~",
    ]
    params = {"texts": texts, "numbers": [1e-7, 1e22, math.inf, 10], "keys": {"1e3": 1, 2: 2}}
    study = sweep.Study(name="1.10", stages={"fit": {"run": "stages:echo", "params": params}})
    copy = load_text(workspace, study.as_yaml())
    assert (copy.name, repr(copy.stages["fit"].params)) == ("1.10", repr(params))


def test_typed_study_keys_keep_their_spelling_or_are_converted(workspace):
    select = "    select: {metric: 1e3, mode: min}\n    variants: {m: {no, 007}}"
    study = load_text(workspace, f"name: 1.10\nseeds: [01, 02]\ndata: 007\n{STAGE}{select}")
    assert (study.name, study.seeds, study.data) == ("1.10", [1, 2], "007")
    assert study.stages["fit"].select.metric == "1e3"
    assert list(study.stages["fit"].variants["m"]) == ["no", "007"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("params: {steps: 10,000}", "study.yaml:4: stages.fit.params: 000 has no `: value`"),
        ("across: {language: [en, no]}", "stages.fit.across.language.1: no is ambiguous; write"),
        ("params: {a: {b: 1}, a.b: 2}", "stages.fit.params.a.b is set twice"),
        ("params: {a: x, a.b: 2}", "params.a.b: it is inside a, which stages.fit.params sets"),
        ("params: {a.b: 2}\n    space: {a: {grid: [{c: 1}]}}", "params.a.b: it is inside a"),
        ("params: {a: [1], a.1: 2}", "params.a.1: index 1 is beyond the end of a list of 1"),
        ("params: {a: *.py}", "put a value that starts with * in quotes"),
        ("params: {a: !!int x}", "stages.fit.params.a: invalid literal"),
        ('params: {a: "\\UFFFFFFFF"}', "study.yaml: "),
    ],
)
def test_refusal_names_key_and_cause(workspace, lines, message):
    with pytest.raises(sweep.StudyError) as error:
        list_params(load_text(workspace, f"{STAGE}    {lines}"))
    assert message in str(error.value)


def test_site_values_keep_their_spelling(workspace):
    text = """
        account: 007
        partition: no
        qos: 1e3
        gpu_type: 1.10
        max_jobs: 20
        flags: {comment: 12e3456, reservation: 2024_01, exclusive: true, nice: 010}
        controller: {account: 0042, qos: null}
    """
    site = sweep.load_site(workspace.write("site.yaml", text))
    assert (site.account, site.partition, site.qos, site.gpu_type) == ("007", "no", "1e3", "1.10")
    assert (site.max_jobs, site.controller.account) == (20, "0042")
    assert site.flags == {
        "comment": "12e3456",
        "reservation": "2024_01",
        "exclusive": True,
        "nice": "010",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flags: {exclude: node1,node2}", "flags: node2 has no `: value`"),
        ("flags: {kill-on-invalid-dep: no}", "flags.kill-on-invalid-dep: no is ambiguous"),
        ("flags:\n  exclusive:", "site.yaml:2: flags.exclusive: give the flag a value"),
        ("max_jobs: 1,000", "max_jobs: input should be a valid integer"),
    ],
)
def test_ambiguous_site_value_is_refused(workspace, text, message):
    with pytest.raises(sweep.StudyError) as error:
        sweep.load_site(workspace.write("site.yaml", text))
    assert message in str(error.value)
