"""The README's bar chart of wheel sizes."""

from pathlib import Path

COLOURS = ("#afb8c1", "#6e7781", "#0969da", "#1a7f37")
LEFT, TOP, BAR, PLOT = 110, 44, 13, 560


def write_chart(path: Path, sizes: dict[str, dict[str, float]]) -> None:
    scale = PLOT / max(max(bars.values()) for bars in sizes.values())
    group = BAR * (len(COLOURS) + 1)
    height, limit = TOP + group * len(sizes) + 14, LEFT + 100 * scale
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<path d="M{limit:.0f} {TOP - 6}V{height - 8}" stroke="#cf222e" stroke-dasharray="4"/>',
        f'<text x="{limit + 6:.0f}" y="{height - 10}" fill="#cf222e">PyPI\'s limit, 100 MiB</text>',
    ]
    labels = list(next(iter(sizes.values())))
    for number, (label, colour) in enumerate(zip(labels, COLOURS, strict=True)):
        left, text = (110, 200, 350, 500)[number], f"wheelslim {label}" if number > 1 else label
        parts.append(f'<rect x="{left}" y="12" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{left + 17}" y="22">{text}</text>')
    for row, (name, bars) in enumerate(sizes.items()):
        top = TOP + row * group
        parts.append(f'<text x="{LEFT - 8}" y="{top + 30}" text-anchor="end">{name}</text>')
        for number, (size, colour) in enumerate(zip(bars.values(), COLOURS, strict=True)):
            y, width = top + number * BAR, size * scale
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="11" fill="{colour}"/>'
            )
            x = round(LEFT + width + 4)
            # A white ground keeps the limit's line out of the number.
            parts.append(f'<rect x="{x}" y="{y}" width="34" height="11" fill="#fff"/>')
            parts.append(f'<text x="{x}" y="{y + 10}" font-size="11">{size:.1f}</text>')
    path.write_text("\n".join([*parts, "</svg>\n"]))
