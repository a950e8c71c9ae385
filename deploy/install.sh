#!/bin/sh
# Installs or upgrades varve for the present user, from a release archive. Models and settings are not touched.
set -eu

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

[ $# = 1 ] || fail "usage: sh install.sh ARCHIVE, which is the path or the URL of varve's .tar.gz"
archive=$1
data=${XDG_DATA_HOME:-$HOME/.local/share}
bin=$HOME/.local/bin
work=$(mktemp -d)
trap 'rm -rf "$work" "$bin/varve.new"' EXIT

case $archive in
http://* | https://*)
    command -v curl >/dev/null || fail "there is no curl; download the archive and its .sha256, and give its path"
    for suffix in "" .sha256; do
        curl --fail --location --silent --show-error --output "$work/download$suffix" "$archive$suffix" ||
            fail "cannot download $archive$suffix"
    done
    archive=$work/download
    ;;
esac
[ -f "$archive" ] || fail "there is no file $archive"
[ -f "$archive.sha256" ] || fail "there is no $1.sha256 to verify the archive; download it from the same release"
[ "$(sha256sum <"$archive" | cut -c -64)" = "$(cut -c -64 <"$archive.sha256")" ] ||
    fail "$1 does not match its checksum; download it again"

mkdir "$work/files"
tar -xzf - --strip-components 1 -C "$work/files" <"$archive" || fail "$1 is not varve's archive for Linux"
[ -f "$work/files/varve" ] || fail "$1 is not varve's archive for Linux"

# The new program is tried before it replaces the old one. The rename leaves a running server its own file.
install -D "$work/files/varve" "$bin/varve.new"
version=$("$bin/varve.new" --version) || fail "the program does not run here; it needs x86-64 and glibc 2.28"
mv "$bin/varve.new" "$bin/varve"
cd "$work/files"
install -Dm 644 deploy/varve-user.service "$data/systemd/user/varve.service"
install -Dm 644 completions/varve.bash "$data/bash-completion/completions/varve"
install -Dm 644 completions/varve.fish "$data/fish/vendor_completions.d/varve.fish"
rm varve
mkdir -p "$data/doc/varve"
cp -R . "$data/doc/varve"

echo "Installed $version as $bin/varve, and its manual in $data/doc/varve."
case :$PATH: in
*:"$bin":*) echo "Start it with: varve" ;;
*) echo "$bin is not on your PATH: add it, or start the program by its whole path." ;;
esac
