"""Where the programs under test are: $SLUICE_BUILD, which is a build folder or a bundle."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SLUICE_BUILD", ROOT / "build")).resolve()
SLUICE = BUILD / "bin" / "sluice"
LIBEXEC = BUILD / "libexec"
