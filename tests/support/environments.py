"""Virtual environments for peers and clients whose requirements would displace ours."""

import subprocess
import venv

from tests.support import zoo


def python_with(*requirements):
    """The interpreter of an environment that holds these. It is kept with the downloads."""

    def make(path):
        # The pip that comes with Python 3.11 cannot resolve the requirements of MLServer.
        venv.create(path, symlinks=True, with_pip=True, upgrade_deps=True)
        install = [path / "bin/python", "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(install, check=True)

    return zoo.cached("venv-" + "-".join(requirements), make) / "bin/python"
