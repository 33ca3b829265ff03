"""Writes small PDF and DOCX files."""

import zipfile
import zlib
from typing import NamedTuple
from xml.sax.saxutils import escape

_FONTS = {"plain": "Helvetica", "bold": "Helvetica-Bold", "mono": "Courier"}
_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
PICTURE = b"q 500 0 0 700 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q"


class Text(NamedTuple):
    """A line on a Letter page, `y` points from its top."""

    text: str
    y: float
    x: float = 72
    size: float = 10
    font: str = "plain"

    def drawn(self):
        string = self.text.replace("ﬁ", "\x01").encode("cp1252").hex()
        return f"BT /{self.font} {self.size} Tf {self.x} {792 - self.y} Td <{string}> Tj ET".encode()


def lines(text, y, **options):
    return [Text(line, y + 12 * place, **options) for place, line in enumerate(text.splitlines())]


def write_pdf(path, pages, outline=(), encrypted=False):
    """A page lists `Text`s and raw operators. `outline` lists (title, page)."""
    encoding = "<< /BaseEncoding /WinAnsiEncoding /Differences [1 /fi] >>"
    fonts = (
        f"/{key} << /Type /Font /Subtype /Type1 /BaseFont /{name} /Encoding {encoding} >>"
        for key, name in _FONTS.items()
    )
    objects = ["<< /Type /Catalog /Pages 2 0 R /Outlines 3 0 R >>", "", "<< >>", f"<< /Font << {' '.join(fonts)} >> >>"]
    for page in pages:
        stream = zlib.compress(b"\n".join(part if isinstance(part, bytes) else part.drawn() for part in page))
        objects += [
            f"<< /Type /Page /Parent 2 0 R /Resources 4 0 R /Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(stream)} /Filter /FlateDecode >>\nstream\n{stream.decode('latin-1')}\nendstream",
        ]
    kids = [f"{number} 0 R" for number in range(5, len(objects), 2)]
    objects[1] = f"<< /Type /Pages /MediaBox [0 0 612 792] /Count {len(kids)} /Kids [{' '.join(kids)}] >>"
    if outline:
        objects[2] = f"<< /First {len(objects) + 1} 0 R >>"
    for place, (title, page) in enumerate(outline, start=1):
        following = f"/Next {len(objects) + 2} 0 R" * (place < len(outline))
        objects.append(f"<< /Title ({title}) /Parent 3 0 R /Dest [{kids[page - 1]} /Fit] {following} >>")
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"
    with path.open("wb") as file:
        file.write(b"%PDF-1.4\n")
        table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
        for number, body in enumerate(objects, start=1):
            table += f"{file.tell():010} 00000 n \n"
            file.write(f"{number} 0 obj\n{body}\nendobj\n".encode("latin-1"))
        trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {lock * encrypted} >>"
        file.write(f"{table}{trailer}\nstartxref\n{file.tell()}\n%%EOF\n".encode())
    return path


def run(text, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{escape(text)}</w:t></w:r>'


def paragraph(text, style="Normal", listed=0):
    """`listed` is 1 for a bullet and 2 for a number."""
    numbering = f'<w:numPr><w:ilvl w:val="0"/><w:numId w:val="{listed}"/></w:numPr>' * bool(listed)
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/>{numbering}</w:pPr>{run(text)}</w:p>'


def word_table(rows):
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl><w:tblPr/>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


def write_docx(path, body, footnotes="", doctype=""):
    """The styles' ids are as a German Word writes them."""
    names = {"berschrift1": "heading 1", "berschrift2": "heading 2", "Code": "Source Code", "Verzeichnis1": "toc 1"}
    styles = "".join(f'<w:style w:styleId="{key}"><w:name w:val="{name}"/></w:style>' for key, name in names.items())
    styles += '<w:style w:styleId="Own"><w:name w:val="Own"/><w:basedOn w:val="Outlined"/></w:style>'
    styles += '<w:style w:styleId="Outlined"><w:pPr><w:outlineLvl w:val="1"/></w:pPr></w:style>'
    numbering = "".join(
        f'<w:abstractNum w:abstractNumId="{key}"><w:lvl w:ilvl="0"><w:numFmt w:val="{form}"/></w:lvl></w:abstractNum>'
        f'<w:num w:numId="{key}"><w:abstractNumId w:val="{key}"/></w:num>'
        for key, form in ((1, "bullet"), (2, "decimal"))
    )
    parts = {"document": f"<w:body>{body}</w:body>", "styles": styles, "numbering": numbering, "footnotes": footnotes}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in parts.items():
            archive.writestr(f"word/{name}.xml", f"{doctype}<w:{name} {_WORD}>{xml}</w:{name}>")
    return path
