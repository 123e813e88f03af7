# Shared by the scripts in this directory, which source it.
set -euo pipefail
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export UV_SYSTEM_CERTS=1 PIP_QUIET=1
unset PYTHONPATH

# Replace the directory $1 with an empty one, and print its absolute path. Refuse a directory of another origin.
create_work_directory() {
    if [ -n "$(ls -A "$1" 2> /dev/null)" ] && [ ! -f "$1/.edgekit-ci" ]; then
        echo "$1 is not empty, and no .ci script created it. Pass a new directory." >&2
        return 1
    fi
    rm -rf "$1" && mkdir -p "$1" && touch "$1/.edgekit-ci" && realpath "$1"
}

# Install Python $1 from conda-forge in the directory $2.
install_python() {
    micromamba create --quiet --yes --prefix "$2" --channel conda-forge "python=$1" > /dev/null
}

# Run `demo`, and then `track` and `mot` on MP4 files, with the environment $1. Outputs go to the current directory.
check_main_commands() {
    local edgekit=$1/bin/edgekit
    "$edgekit" demo
    "$edgekit" track edgekit-demo/clip.mp4 --box 238,149,80,80 --out demo.csv 2>&1 | tee track.log
    grep -q "step int8" track.log

    # The first run converts the sequence to an MP4, which `mot` then reads.
    local sequence=$EDGEKIT_ASSETS/data/mot/TUD-Campus/img1
    "$edgekit" track "$sequence" --box 399,182,121,229 --out track.csv --video street.mp4
    test "$(wc -l < track.csv)" -eq 72
    EDGEKIT_DETECTOR_URL=file://$EDGEKIT_ASSETS/data/weights/yolox_nano.onnx XDG_CACHE_HOME=$PWD/cache \
        "$edgekit" mot street.mp4 --out people.txt --video people.mp4
    test "$(wc -l < people.txt)" -gt 100
}
