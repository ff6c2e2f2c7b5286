#!/bin/sh
# Compile the joiner for each machine, into the given folder or beside this script.
# The committed builds are those of Debian 12's gcc and gcc-aarch64-linux-gnu.
set -eu
source=$(dirname "$0")
output=${1:-$source}

build() {
    machine=$1
    shift
    "$machine-linux-gnu-gcc" -Os -Wall -Werror -fPIE -ffreestanding -fno-stack-protector \
        -fno-asynchronous-unwind-tables -U_FORTIFY_SOURCE "$@" -nostdlib -static \
        -Wl,-T,"$source/joiner.ld",--build-id=none,-e,join \
        "$source/joiner.c" "$source/packs.c" "$source/folders.c" -o "$output/$machine.elf"
    "$machine-linux-gnu-objcopy" -O binary "$output/$machine.elf" "$output/$machine.bin"
    chmod 644 "$output/$machine.bin"
    rm "$output/$machine.elf"
}

build x86_64 -fcf-protection=full
build aarch64 -mcmodel=tiny -mbranch-protection=standard
