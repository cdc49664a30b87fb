# Sourced by scripts/demo and scripts/test: `prepare EXTRAS` makes a virtual environment and puts it first on PATH.
# PYTHON picks the interpreter, VENV the folder, and PINS adds requirements, such as "numpy==1.26.*".

ROOT=$(cd "$(dirname "$0")/.." && pwd)
VENV=${VENV:-$ROOT/.venv}

find_python() {
    for candidate in ${PYTHON:-python3 python python3.14 python3.13 python3.12 python3.11 python3.10}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "trtserve needs Python 3.10 or later: install it, or set PYTHON to its path" >&2
    return 2
}

prepare() {
    if ! "$VENV/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv "$VENV" || {
            echo "cannot make a virtual environment: on Debian, Ubuntu and JetPack, run 'apt install python3-venv'" >&2
            exit 2
        }
    fi
    stamp=$VENV/installed$(echo "$1" | tr -c 'a-z\n' -)
    wanted="$ROOT ${PINS:-} $(cksum <"$ROOT/pyproject.toml")"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing trtserve$1 into $VENV ..." >&2
        set -f # PINS is split into words, but not expanded.
        "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$ROOT$1" ${PINS:-} >&2
        set +f
        echo "$wanted" >"$stamp"
    fi
    PATH=$VENV/bin:$PATH
    export PATH
}
