from steps_py.report.page import render_report_page
from steps_py.report.table import Table


def test_report_page_escapes_html():
    table = Table("<script>", ["system"], [["<b>&"]], [], ["<script>"], ["<script>"])
    page = render_report_page(table, "WER", [], [])
    assert "<script>" not in page
    assert "<td>&lt;b&gt;&amp;</td>" in page
