# Set-up shared by the scripts. Source it; it defines functions and runs nothing.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
venv=${XDG_CACHE_HOME:-$HOME/.cache}/expertd/venv
vllm_venv=${XDG_CACHE_HOME:-$HOME/.cache}/expertd/vllm-venv
tools=${XDG_CACHE_HOME:-$HOME/.cache}/expertd/tools

# GCC 16 and CMake 4.4 must be on the path already. nvcc needs the distribution's older g++.
client_packages=(
  g++ make ninja-build pkg-config
  libabsl-dev libgrpc++-dev libprotobuf-dev libssl-dev libxxhash-dev nlohmann-json3-dev
  protobuf-compiler protobuf-compiler-grpc
)
build_packages=(
  "${client_packages[@]}"
  libcivetweb-dev libcurl4-openssl-dev libgmock-dev libgtest-dev libhwy-dev libspdlog-dev
  prometheus-cpp-dev zlib1g-dev
)
# shellcheck disable=SC2034 # For the scripts that source this.
sanitizer_packages=(clang-22 libclang-rt-22-dev llvm-22)

# Installs those of the named Debian or Ubuntu packages that are missing.
install_packages() {
  local missing=() package sudo=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

# Sets up build/. The arguments go to CMake; options already set there are kept.
configure() {
  CMAKE_GENERATOR=Ninja cmake -S "$root" -B "$build" --log-level=NOTICE "$@" >&2
}

# Builds the named targets.
build_targets() {
  install_packages "${build_packages[@]}"
  [[ -f $build/build.ninja || -f $build/Makefile ]] || configure -DCMAKE_BUILD_TYPE=Release
  cmake --build "$build" --parallel "$(nproc)" --target "$@" >&2
}

# Makes $venv hold the Python packages of the tests and the checks.
install_python_tools() {
  local wanted=$root/tests/e2e/requirements.txt
  cmp -s "$wanted" "$venv/requirements.txt" && return
  install_packages python3-venv
  echo "Installing PyTorch and transformers, several gigabytes, in $venv" >&2
  /usr/bin/python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --no-compile --requirement "$wanted" >&2
  cp "$wanted" "$venv/requirements.txt"
}

# Puts Hugging Face's client in $tools/hub.
install_hub_client() {
  [[ -x $tools/hub/bin/hf ]] && return
  install_packages python3-venv || return
  echo "Installing huggingface_hub in $tools" >&2
  /usr/bin/python3 -m venv "$tools/hub" &&
    "$tools/hub/bin/pip" install --quiet huggingface_hub==2.10.0 >&2
}

# Makes $vllm_venv hold vLLM, which pins another torch than $venv's.
install_vllm() {
  local wanted=("$root"/tests/e2e/vllm/{requirements,excludes}.txt)
  cat "${wanted[@]}" | cmp -s - "$vllm_venv/requirements.txt" && return
  echo "Installing vLLM, several gigabytes, in $vllm_venv" >&2
  /usr/bin/python3 -m venv --clear "$vllm_venv"
  "$vllm_venv/bin/pip" install --quiet uv==0.14.1 >&2 # pip cannot leave out a dependency.
  "$vllm_venv/bin/uv" pip install --quiet --no-cache --system-certs --python "$vllm_venv" \
    --requirements "${wanted[0]}" --excludes "${wanted[1]}" >&2
  cat "${wanted[@]}" >"$vllm_venv/requirements.txt"
}

# Sets up build/ to make the Python package too, for $venv.
configure_with_python() {
  install_packages "${build_packages[@]}" python3-dev
  install_python_tools
  configure -DEXPERTD_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python"
}

# Usage: install_from_conda FOLDER PROGRAM PACKAGE...
# Puts conda-forge's packages in $tools/FOLDER, unless PROGRAM is there or micromamba is missing.
install_from_conda() {
  [[ -x $tools/$1/bin/$2 ]] && return
  command -v micromamba >/dev/null || return 0
  echo "Installing $1 in $tools" >&2
  micromamba create --quiet --yes --prefix "$tools/$1" --channel conda-forge "${@:3}" >&2
}

install_kubernetes() {
  install_from_conda kubernetes kube-apiserver etcd kubernetes-client=1.34 kubernetes-server=1.34
}

install_grpcurl() { install_from_conda grpcurl grpcurl grpcurl; }

# Puts perf_analyzer, and the CUDA runtime that it links, in $tools. Its own package needs glibc
# 2.38, which Debian 12 lacks, so it comes from a release of tritonclient that included it.
install_perf_analyzer() {
  install_packages libb64-0d || return
  [[ -x $tools/perf_analyzer/bin/perf_analyzer ]] && return
  echo "Installing perf_analyzer in $tools" >&2
  "$venv/bin/pip" install --quiet --no-compile --no-deps --target "$tools/perf_analyzer" \
    tritonclient==2.51.0 nvidia-cuda-runtime-cu12==12.9.79 >&2
}

# Unpacks Prometheus and promtool in $tools, since installing the package would start a service.
install_prometheus() (
  [[ -x $tools/prometheus/usr/bin/promtool ]] && return
  echo "Unpacking Prometheus in $tools" >&2
  local packages=(prometheus) package sudo=()
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq >&2 || return
  # Later releases have promtool in a package of its own.
  [[ $(apt-cache depends prometheus) == *promtool* ]] && packages+=(promtool)
  mkdir -p "$tools/prometheus" && cd "$tools/prometheus" || return
  apt-get download -qq "${packages[@]}" >&2 || return
  for package in *.deb; do dpkg --extract "$package" . && rm "$package" || return; done
)
