# Set-up that the other scripts share. It installs system packages with apt, and everything else into .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
jobs=$(nproc)

step() { printf '\n== %s\n' "$*" >&2; }

install_system_packages() {
  local package missing=() sudo=()
  for package in "$@"; do
    dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  step "Installing ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Takes names of dependency groups in pyproject.toml.
install_python_groups() {
  step "Installing Python packages: $*"
  python -m pip install --quiet "${@/#/--group=$root/pyproject.toml:}"
}

set_up() {
  install_system_packages g++ git ca-certificates ccache python3-dev python3-venv libhwy-dev libtbb-dev \
    libgtest-dev libbenchmark-dev
  # The system's packages stay visible, so that a benchmark finds the peers installed there.
  [[ -x $venv/bin/pip ]] || python3 -m venv --system-site-packages "$venv"
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH CMAKE_GENERATOR=Ninja
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$root
  # All builds share their objects through ccache, to which c++ and the g++ that pip would choose are two compilers.
  export CXX=${CXX:-c++}
  python -m pip install --quiet 'pip>=25.1'
  install_python_groups build
  site_packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "$root/python" >"$site_packages/sumexp.pth"
}

has_gpu() { nvidia-smi --list-gpus 2>/dev/null | grep -q GPU; }

# Makes CMake find nvcc, and compile for one architecture: this machine's, or else sm_90.
set_up_cuda() {
  if [[ -z ${CUDACXX:-} ]] && ! CUDACXX=$(command -v nvcc /usr/local/cuda/bin/nvcc | head -n 1 | grep .); then
    install_python_groups cuda
    CUDACXX=$site_packages/nvidia/cu13/bin/nvcc
    export LD_LIBRARY_PATH=$site_packages/nvidia/cu13/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} # for cuBLAS
  fi
  python -m pip install --quiet --no-deps -r "$root/cmake/cutlass.txt" # for its headers alone
  export CUDACXX CUDAARCHS=${CUDAARCHS:-$(has_gpu && echo native || echo 90-real)}
}

# Takes the name of a preset in CMakePresets.json, and any targets. Goes to the root, where CMake looks for presets.
build() {
  step "Building build-$1"
  cd "$root"
  [[ $1 == sanitized ]] || rm -f python/sumexp/_core.*.so # it may be another preset's
  cmake --preset "$1" --log-level=WARNING -DPython_EXECUTABLE="$venv/bin/python"
  cmake --build --preset "$1" --parallel "$jobs" ${2:+--target "${@:2}"}
}
