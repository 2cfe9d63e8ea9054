# Set-up shared by the scripts. Source it; it defines functions and runs nothing.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
venv=${XDG_CACHE_HOME:-$HOME/.cache}/expertd/venv
tools=${XDG_CACHE_HOME:-$HOME/.cache}/expertd/tools

build_packages=(
  cmake g++ ninja-build pkg-config
  libabsl-dev libcivetweb-dev libcurl4-openssl-dev libgmock-dev libgrpc++-dev libgtest-dev
  libhwy-dev libprotobuf-dev libspdlog-dev libssl-dev libxxhash-dev nlohmann-json3-dev
  prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc zlib1g-dev
)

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

# Sets up build/ to make the Python package too, for $venv. The arguments go to CMake.
configure_with_python() {
  install_packages "${build_packages[@]}" python3-dev
  install_python_tools
  configure -DEXPERTD_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python" "$@"
}

# Puts a Kubernetes API server, etcd and kubectl in $tools. Without micromamba it does nothing.
install_kubernetes() {
  [[ -x $tools/kubernetes/bin/kube-apiserver ]] && return
  command -v micromamba >/dev/null || return 0
  echo "Installing Kubernetes in $tools" >&2
  micromamba create --quiet --yes --prefix "$tools/kubernetes" --channel conda-forge \
    etcd kubernetes-client=1.34 kubernetes-server=1.34 >&2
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
