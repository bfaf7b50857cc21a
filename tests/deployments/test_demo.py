"""Tests of the demo's files, which do not run its pipeline."""

from nightrec.deployments.demo import select_visitor_session, write_demo
from nightrec.recmodels.data.funnel_simulator import FunnelShop
from nightrec.recmodels.data.simulator import ShopSize
from nightrec.schemas.config_file import load_config
from nightrec.tasks.ingest.tasks import ingest_sources
from nightrec.tasks.runtime.run import Run

SHOP = FunnelShop(ShopSize(users=50, items=60, clicks=400, days=2))


def test_demo_config_ingests_every_simulated_event(tmp_path):
    config = load_config(write_demo(tmp_path, SHOP))
    accounting = ingest_sources.function(Run(config))
    assert accounting.kept == SHOP.simulate_events(impressions=True).height


def test_visitor_session_has_three_distinct_items_with_their_titles():
    session = select_visitor_session(SHOP)
    assert session.join(SHOP.build_item_table(), on=["item", "title"])["item"].n_unique() == 3
