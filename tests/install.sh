#!/usr/bin/env bash
# Installs the package as a stranger would, in a fresh environment outside the checkout, and trains with it.
# Then the light install answers with a model of each task, as the full one does.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache

"${PYTHON:-python3}" -m venv environment
pip=(environment/bin/python -m pip --quiet --disable-pip-version-check)
"${pip[@]}" install build "$(grep '^torch' "$checkout/requirements.txt")"
environment/bin/python -m build --outdir dist "$checkout" >build.log  # the sdist, then the wheel from it

# check NAME SOURCE KERNELS
check() {
  "${pip[@]}" install --no-cache-dir "$2"
  environment/bin/briskbert --version
  environment/bin/briskbert --config pretrain_tiny --training-steps 20 --run-dir "$1" 2>"$1.log" || { cat "$1.log"; exit 1; }
  grep -E "\"kernels\": \"($3)\"" "$1/summary.json"
  [ "$1" != wheel ] || environment/bin/python "$checkout/tests/light_install.py" train
  "${pip[@]}" uninstall --yes briskbert
  echo "$1: installed, and trained"
}

native='amx|avx.*|neon.*|portable'
check wheel dist/*.whl "$native"
export MAKEFLAGS=OPTIMISE=-O0  # The wheel has shown the real build, and the next two only look for missing files.
check sdist dist/*.tar.gz "$native"
check git "git+file://$checkout" "$native"  # what is committed
unset MAKEFLAGS
CXX=no-compiler check no-compiler dist/*.tar.gz reference
grep 'plain PyTorch ops' no-compiler.log

"${PYTHON:-python3}" -m venv --without-pip light
"${pip[@]}" --python light/bin/python install "$checkout/light"
size=$(du -sm light | cut -f1)
echo "light: $size MB"
[ "$size" -lt 200 ]
light/bin/python "$checkout/tests/light_install.py" answer
echo "light: installed, and answered"
