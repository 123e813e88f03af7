#!/usr/bin/env bash
# Every check that needs a GPU, on any CUDA machine with TensorRT and a CUDA build of torch, Jetson included.
#
#     benchmarks/gpu.sh [--list | PART ...]
#
# With no argument it runs all parts. A part that fails, or exceeds LIMIT seconds (470; raise it on a Jetson), is
# stopped and listed at the end. Bundles are cached in the directory KEEP, and engines in the default cache.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

list_models() {
    python -c "from edgekit.export.registry import MODELS; print(*(n for n, m in MODELS.items() if m.task in '$1'))"
}

list_parts() {
    echo build backend-tests plugin-tests sanitizer training deformable embed people accuracy-tracking accuracy-reid
    echo multi-object peers starter
    for model in $(list_models tracking); do echo "targets:$model" "families:$model"; done
    for model in $(list_models tracking,reid); do echo "engines:$model"; done
}

run_part() {
    local data=$EDGEKIT_ASSETS/data model=${1#*:}
    local pytest=(python -m pytest -q -n 0) targets=(python -m benchmarks.gpu_targets)
    case $1 in
        build) python -m edgekit build edgetrack --force ;;
        backend-tests) "${pytest[@]}" tests/backends ;;
        plugin-tests) "${pytest[@]}" tests/plugins/test_{cuda,trt_plugins}.py -k "not sanitizer" ;;
        sanitizer) "${pytest[@]}" tests/plugins/test_cuda.py -k sanitizer ;;
        training) "${pytest[@]}" -m "" tests/training/test_runs.py ;;
        deformable) python -m benchmarks.deformable --no-cpu ;;
        embed) "${targets[@]}" embed "$data/weights/osnet_x0_25_msmt17.pth" ;;
        people) python -m benchmarks.people "$data/weights/osnet_x0_25_msmt17.pth" "$data/mot" --backend tensorrt ;;
        multi-object)
            python -m benchmarks.multi_object speed "$data/weights/osnet_x0_25_msmt17.pth" "$data/mot" --backend tensorrt ;;
        accuracy-tracking) "${targets[@]}" accuracy edgetrack "$data/sot" ;;
        accuracy-reid)
            python -m edgekit export osnet_x0_25 --weights "$data/weights/osnet_x0_25_market1501.pth" \
                --precision fp16 -o "$KEEP/osnet" --force && "${targets[@]}" accuracy "$KEEP/osnet" "$data/reid" ;;
        peers) python -m benchmarks.peers "$data" --backend tensorrt --keep "$KEEP" ;;
        starter)
            python -m benchmarks.tracking "$data/train_clips" "$data/sot" --backend tensorrt --accuracy --keep "$KEEP" ;;
        targets:*) "${targets[@]}" trackers "$model" --keep "$KEEP" ;;
        families:*) mkdir -p "$KEEP/random" && python -m benchmarks.families "$model" --backend tensorrt --keep "$KEEP/random" ;;
        engines:*)
            "${pytest[@]}" -m "" \
                "tests/backends/test_tensorrt.py::test_every_graph_of_every_model_builds_at_every_precision[$model]" ;;
        *) echo "There is no part named $1; --list prints the parts." >&2 && return 2 ;;
    esac
}

if [[ ${1-} == --list ]]; then
    list_parts | tr ' ' '\n'
    exit
fi
export EDGEKIT_ASSETS=${EDGEKIT_ASSETS:?set it to the directory that contains data/ and reference/golden/}
export KEEP=${KEEP:-$(mktemp -d)}
export EDGEKIT_TEST_BUNDLES=${EDGEKIT_TEST_BUNDLES:-$KEEP/tests}
mkdir -p "$EDGEKIT_TEST_BUNDLES"
export -f run_part

# `timeout` runs in its own process group, which does not receive SIGINT from the terminal.
trap 'kill $!; exit 130' INT TERM
failed=()
for part in ${*:-$(list_parts)}; do
    echo "== $part"
    SECONDS=0
    timeout "${LIMIT:-470}" bash -c 'run_part "$0"' "$part" &
    wait $! || failed+=("$part")
    echo "== $part took $SECONDS s"
done
if ((${#failed[@]})); then
    echo "Failed or timed out: ${failed[*]}" >&2
    exit 1
fi
