from whicharm.cli.output import amount, figure, print_table


def test_a_name_stays_text_in_a_table(capsys):
    print_table(["variant", "trials"], [["[bold]a[/x] :smile: \x1b[2J\u202e", "1"], ["é" * 300, "2"]])
    shown = capsys.readouterr().out
    assert r"[bold]a[/x] :smile: \x1b[2J\u202e" in shown
    assert "é" * 300 in shown


def test_undefined_is_not_shown_as_zero():
    assert [figure(None), figure(0.0), amount(1200.0), amount(0.5)] == ["-", "0.0", "1,200", "0.5"]
