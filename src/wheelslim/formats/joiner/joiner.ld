/* writer.py counts on these distances. */
SECTIONS {
    .text 0 : { *(.start_of) . = 0x100; *(.join) *(.text*) *(.rodata*) . = 0x1000; } =0
    table = . + 0x10000;
    /DISCARD/ : { *(.comment) *(.note*) *(.eh_frame) }
}
