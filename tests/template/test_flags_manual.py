import subprocess

from support.programs import ROOT, SLUICE


def test_the_manual_is_current():
    generated = subprocess.run([SLUICE, "manual"], capture_output=True, text=True, check=True).stdout
    assert (ROOT / "docs" / "flags.md").read_text() == generated, "Run `sluice manual > docs/flags.md`."
