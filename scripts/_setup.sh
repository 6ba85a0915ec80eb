# Sourced by the other scripts. It leaves the working directory alone and reports on stderr.
#
#   setup [EXTRAS]                       the project in .venv and a Redis server, both on PATH
#   setup_python [EXTRAS]                the project alone
#   setup_arq                            $ARQ_PYTHON, since arq pins an old redis-py
#   need_program PROGRAM DEBIAN_PACKAGE  any other program on PATH

CHECKOUT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$CHECKOUT/.venv
TOOLS=$CHECKOUT/.tools
CONSTRAINTS=$CHECKOUT/scripts/constraints.txt
ARQ_PYTHON=$TOOLS/arq/bin/python
# The tests mostly wait for other processes, so four at a time suit even two cores.
PARALLEL=(--numprocesses 4 --dist worksteal)

say() { printf '%s\n' "$*" >&2; }
fail() { say "error: $*"; exit 2; }
have() { command -v "$1" >/dev/null 2>&1; }

setup() {
    setup_python "${1:-}"
    have valkey-server || need_program redis-server redis-server
}

setup_python() {
    local extras=${1:-}
    [ -x "$VENV/bin/pip" ] || make_venv
    # Installed again when the requirements change or the checkout moves.
    local stamp=$VENV/.installed-${extras:-base} wanted
    wanted="$CHECKOUT $(cat "$CHECKOUT/setup.cfg" "$CONSTRAINTS" | cksum)"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        say "Installing histostore${extras:+[$extras]} and its dependencies into $VENV"
        install_pinned "$VENV/bin/python" "$extras"
        printf '%s\n' "$wanted" >"$stamp"
    fi
    export PATH=$VENV/bin:$PATH:$TOOLS/bin
}

# install_pinned PYTHON EXTRAS [REQUIREMENT...]. A NAME==VERSION there replaces the pinned one.
install_pinned() {
    local python=$1 extras=$2 pins requirement
    shift 2
    pins=$(cat "$CONSTRAINTS")
    for requirement in "$@"; do
        [[ $requirement != *==* ]] || pins=$(grep -v "^${requirement%%==*}==" <<<"$pins" || true)
    done
    printf '%s\n' "$pins" >"${python%/*}/constraints.txt"
    "$python" -m pip install --quiet --disable-pip-version-check --editable "$CHECKOUT${extras:+[$extras]}" \
        --constraint "${python%/*}/constraints.txt" "$@" >&2 ||
        fail "pip could not install the project; its reason is above."
}

setup_arq() {
    [ -x "$ARQ_PYTHON" ] || "$VENV/bin/python" -m venv "$TOOLS/arq"
    say "Installing histostore[arq] and what its tests need into $TOOLS/arq"
    install_pinned "$ARQ_PYTHON" arq arq==0.28.0 redis==5.3.1 rq-scheduler==0.14.0 \
        docutils httpx pytest pytest-timeout pytest-xdist sentry-sdk
    "$ARQ_PYTHON" -c 'import arq'  # without it, its tests would be skipped
}

make_venv() {
    local python
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python3.10}; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || continue
        # Debian ships venv's installer as a package of its own.
        "$python" -c 'import ensurepip' 2>/dev/null || install_from_system python3-venv
        say "Creating a virtual environment in $VENV"
        "$python" -m venv "$VENV" >&2 || fail "$python could not create $VENV."
        return
    done
    fail "Python 3.10 or later is needed. Install it, or name it in PYTHON."
}

need_program() {
    local program=$1 package=$2
    export PATH=$PATH:$TOOLS/bin
    have "$program" && return
    case $package in
        # conda-forge comes first, since it needs no root.
        redis-server) install_from_conda_forge "$package" || install_from_system "$package" ;;
        # Installing Debian's package would start a service that listens on every interface.
        prometheus | nginx) unpack_from_debian "$package" || install_from_system "$package" ;;
        *) install_from_system "$package" ;;
    esac
    hash -r
    have "$program" || fail "$program is still not on PATH. Install it and run this again."
}

install_from_conda_forge() {
    local program=$1 conda
    for conda in micromamba mamba conda; do
        have "$conda" || continue
        say "Installing $program from conda-forge into $TOOLS/$program, with $conda"
        "$conda" create --yes --quiet --prefix "$TOOLS/$program" \
            --override-channels --channel conda-forge "$program" >&2 || continue
        # Only the program goes on PATH, not the openssl and others that come with it.
        mkdir -p "$TOOLS/bin"
        ln -sf "../$program/bin/$program" "$TOOLS/bin/$program"
        return
    done
    return 1
}

unpack_from_debian() (
    package=$1
    have apt-get || return 1
    say "Unpacking the system package $package into $TOOLS/$package, without installing it"
    mkdir -p "$TOOLS/$package" "$TOOLS/bin" && cd "$TOOLS/$package" || return 1
    download() { apt-get download -qq -o APT::Sandbox::User=root "$package"; }
    download 2>/dev/null || { as_root apt-get update -qq; download; } >&2 || return 1
    dpkg --extract ./*.deb . && rm ./*.deb && cd ../bin && ln -sf "../$package"/usr/*bin/* .
)

install_from_system() {
    local package=$1 other_name=${1%-server}
    if have apt-get; then
        say "Installing the system package $package, with apt-get"
        # One unreachable source fails the update, yet the package may well be there.
        as_root apt-get update -qq || true
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --yes --no-install-recommends "$package"
    elif have brew; then
        say "Installing $other_name, with Homebrew"
        brew install "$other_name"
    elif have dnf; then
        say "Installing the system package $other_name, with dnf"
        as_root dnf install --assumeyes "$other_name"
    elif have pacman; then
        say "Installing the system package $other_name, with pacman"
        as_root pacman --sync --needed --noconfirm "$other_name"
    elif have apk; then
        say "Installing the system package $other_name, with apk"
        as_root apk add "$other_name"
    else
        false
    fi >&2 || fail "Could not install $package. Install it yourself and run this again."
}

as_root() {
    if [ "$EUID" -eq 0 ]; then "$@"; else sudo "$@"; fi
}
