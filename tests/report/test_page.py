"""The HTML report, as a real browser builds it."""

import os
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser

import onnx
import pytest

from qpasses.testing import parse_model
from tests.support.command import run_command

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
MARKUP = "</title></svg><img src=x onerror=\"document.write('<marquee>')\"><script>1</script>"
QUANTIZER = """g (float[64] x) => (uint8[64] y) <float s = {0.05}, uint8 z = {101}> {
  y = QuantizeLinear(x, s, z)
}"""


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text.append(data)


def opened_in_browser(page):
    flags = ["--headless", "--dump-dom", "--no-first-run", "--disable-gpu", "--disable-quic"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [BROWSER, *flags, f"--user-data-dir={page.parent / 'profile'}", page.as_uri()]
    done = subprocess.run(command, capture_output=True, check=True, timeout=120)
    return Document(done.stdout.decode())


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")
def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path, capsys):
    model = parse_model(QUANTIZER)
    (node,) = model.graph.node
    node.name = f"node {MARKUP}"
    node.input[0] = model.graph.input[0].name = MARKUP
    node.output[0] = model.graph.output[0].name = f"result {MARKUP}"
    source, page = tmp_path / "in.onnx", tmp_path / "report.html"
    onnx.save(model, source)
    flags = ["--target", "arithmetic", "--report", page]
    assert run_command(capsys, "optimize", source, tmp_path / "out.onnx", *flags).code == 0

    document = opened_in_browser(page)
    assert not {"img", "script", "marquee", "link"} & set(document.tags)
    assert not {"src", "href", "onerror"} & document.attributes
    assert MARKUP in document.text
    assert {"Validation: exact; ", "lower_quantize", "QuantizeLinear", "Round"} <= set(
        document.text
    )
    assert document.tags["figure"] == 2
