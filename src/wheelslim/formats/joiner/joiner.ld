/* writer.py counts on these distances. */
SECTIONS {
    .text 0 : { *(.start_of) . = 0x100; *(.join) *(.text*) *(.rodata*) . = 0x2000; } =0
    table = . + 0x10000;
    .data : { *(.data*) *(.bss*) *(.got*) }
    ASSERT(SIZEOF(.data) == 0, "The joiner may have no data outside its table.")
    /DISCARD/ : { *(.comment) *(.note*) *(.eh_frame) }
}
