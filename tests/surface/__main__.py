from tests.surface.sections import SECTIONS, lines_of, snapshot_of

for section in SECTIONS:
    snapshot_of(section).write_text("\n".join(lines_of(section)) + "\n")
