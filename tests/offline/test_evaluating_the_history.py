import pytest

from tests.support.logs import answer, refusal


def test_the_history_and_both_exports_agree(service, tmp_path, monkeypatch):
    service.create(
        variants=["a", "=b"], policy="uniform", window_seconds=5, reward_range=[-5, 20], missing_reward=-1
    )
    decisions = service.choose_many(600)
    service.reward_many([one for one in decisions if one["variant"] == "=b"], reward=20)
    service.clock.advance(600)
    service.choose_many(7)
    service.drain()
    monkeypatch.setenv("WHICHARM_DATABASE_URL", service.database_url)
    monkeypatch.setattr("whicharm.runtime.wiring.wall_clock", service.clock)
    policies = ("--policy", "always:=b", "--policy", "always:a", "--policy", "thompson")
    result = answer("evaluate", "--experiment", "test", *policies)
    assert (result["rows"], result["unmatured_rows"]) == (600, 7)
    assert [one["estimate"] for one in result["policies"][:2]] == pytest.approx([20, -1])
    for format in ("csv", "jsonl"):
        file = tmp_path / f"trials.{format}"
        file.write_bytes(b"".join(service.parts.reports.export("test", format)))
        given = ("--reward-range", "-5,20", "--missing-reward", -1)
        exported = answer("evaluate", file, *given, *policies)
        for one, expected in zip(exported["policies"][:2], result["policies"][:2], strict=True):
            assert one["interval"] == pytest.approx(expected["interval"])
            assert one["ips"] == pytest.approx(expected["ips"])
        plain = answer("evaluate", file, *policies)
        assert (plain["policies"][1]["estimate"], plain["missing_reward"]) == (pytest.approx(-1), -1)
        assert answer("evaluate", file, *policies, "--missing-reward", 3)["policies"][1]["estimate"] == 3


def exported(service, folder, format="csv", name="test"):
    service.clock.advance(600)
    service.drain()
    (file := folder / f"{name}.{format}").write_bytes(b"".join(service.parts.reports.export(name, format)))
    return file


def test_the_export_of_a_clipped_experiment_counts_an_order_at_its_cap(service, tmp_path):
    service.create(policy="uniform", window_seconds=5, reward_range=[0, 500], clip_rewards=True)
    decisions = service.choose_many(1000)
    service.reward_many(decisions[:1], reward=90_000)
    service.reward_many(decisions[1:100], reward=50)
    for format in ("jsonl", "csv"):
        file = exported(service, tmp_path, format)
        assert answer("evaluate", file, "--policy", "uniform")["policies"][0]["estimate"] == pytest.approx(
            5.45
        )
    report = answer("analyze", file)
    assert (report["test"], sum(each["total"] for each in report["variants"])) == ("welch", 5450)
    assert "logged probabilities" in report["health"][0]["message"]


def test_exports_of_two_experiments_are_not_pooled(service, tmp_path):
    service.create(policy="uniform", window_seconds=5)
    service.create(name="other", policy="uniform", window_seconds=5)
    service.choose_many(20)
    service.choose_many(20, experiment="other")
    first, second = (exported(service, tmp_path, name=name) for name in ("test", "other"))
    first.write_text(first.read_text() + second.read_text().partition("\n")[2])
    assert "more than one experiment" in refusal("evaluate", first, "--policy", "uniform")
    assert "more than one experiment" in refusal("analyze", first)


def test_a_variant_added_later_is_judged_while_on_offer(service, tmp_path):
    service.create(policy="uniform", window_seconds=5)
    service.choose_many(600)
    service.clock.advance(1)
    service.patch(variants=["c"])
    added = [one for one in service.choose_many(600) if one["variant"] == "c"]
    service.reward_many(added)
    service.clock.advance(600)
    service.drain()
    file = tmp_path / "trials.jsonl"
    file.write_bytes(b"".join(service.parts.reports.export("test", "jsonl")))
    uniform, always = answer("evaluate", file, "--policy", "uniform", "--policy", "always:c")["policies"]
    assert uniform["estimate"] == pytest.approx(len(added) / 1200)
    assert (always["rows"], always["estimate"]) == (600, 1)
