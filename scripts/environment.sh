# Sourced by the other scripts. `use_environment EXTRA [VERSIONS]` makes a virtual environment that holds the package
# with that extra, unless it is there already, and puts it on the PATH. VERSIONS names a file in scripts/versions.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local extra=$1 versions=${2:-current}
  local folder=$root/.venv constraints=$root/scripts/versions/$versions.txt
  [ "$versions" = current ] || folder+=-$versions
  local stamp=$folder/installed-$extra wanted
  wanted=$(cat "$root/pyproject.toml" "$constraints" | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing moe_layer[$extra] into $folder" >&2
    [ -x "$folder/bin/pip" ] || "${PYTHON:-python3}" -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet --constraint "$constraints" --editable "$root[$extra]"
    echo "$wanted" >"$stamp"
  fi
  export PATH=$folder/bin:$PATH
}
