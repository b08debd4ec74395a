"""The Grafana dashboard asks only for what a server exports."""

import json
import re

import promql_parser
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.programs import ROOT

DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "sluice.json").read_text())
SCRAPE_LABELS = {"job", "instance"}  # Prometheus adds them


@pytest.fixture(scope="module")
def exported(serve_for_module, byte_model):
    """Each sample's name, with its family's type and its labels. This server has every family and label."""
    flags = ("--enable-metrics", "--disaggregation-mode", "decode", "--dp", 2, "--gpu-id-step", 0)
    server = serve_for_module(*flags, model=byte_model, env={"SLUICE_CLUSTER_KEY": "a key that no peer needs"})
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {one.name: (family.type, {*one.labels, *SCRAPE_LABELS}) for family in families for one in family.samples}


def faults_of(query, exported, shown_labels=()):
    selectors, rated, wanted = [], set(), set(shown_labels)

    def visit(node):
        if isinstance(node, promql_parser.MatrixSelector):
            rated.add(node.vector_selector.name)
        elif isinstance(node, promql_parser.VectorSelector):
            selectors.append(node)
        elif isinstance(node, promql_parser.AggregateExpr) and node.modifier:
            wanted.update(node.modifier.labels)
        return True

    promql_parser.walk(promql_parser.parse(query.replace("$__rate_interval", "1m")), pre_visit=visit)
    assert selectors, query
    for selector in selectors:
        if selector.name not in exported:
            yield f"{selector.name} is not exported"
            continue
        kind, labels = exported[selector.name]
        for label in (wanted | {matcher.name for matcher in selector.matchers.matchers}) - labels:
            yield f"{selector.name} has no {label}"
        if (selector.name in rated) == (kind == "gauge"):
            yield f"{selector.name} is a {kind}"


def test_panels(exported):
    targets = [target for panel in DASHBOARD["panels"] if panel["type"] != "row" for target in panel["targets"]]
    assert targets
    for target in targets:
        assert not list(faults_of(target["expr"], exported, re.findall(r"{{(\w+)}}", target["legendFormat"])))


def test_variables(exported):
    variables = DASHBOARD["templating"]["list"]
    assert set(re.findall(r"\${?([a-z]+)", json.dumps(DASHBOARD))) == {variable["name"] for variable in variables}
    for variable in variables[1:]:
        query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert not list(faults_of(query, exported, [label]))


def test_faults_are_found(exported):
    query = "sum by (rank) (rate(sglang:token_usage[1m])) / sglang:nothing"
    expected = ["sglang:token_usage has no rank", "sglang:token_usage is a gauge", "sglang:nothing is not exported"]
    assert list(faults_of(query, exported)) == expected
