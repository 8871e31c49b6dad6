"""Made-up rows in each publisher's layout."""

import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading.helpers import T0, changes_of, items_of, rows_of, users_of

from deeptimestream.errors import InputError
from deeptimestream.reading import read_events, read_more

USER, ASIN = "A0000000000001", "B000000001"
REVIEW = {"reviewerID": USER, "asin": ASIN, "unixReviewTime": T0}
REVIEWS = "\n".join(json.dumps(REVIEW | {"verified": flag}) for flag in (True, False))
REVIEW_2023 = {"asin": "x", "parent_asin": ASIN, "user_id": USER, "timestamp": T0 * 1000}
CABLE = {"category": "Cables & Plugs", "brand": "Acme", "price": 1299.5}
PATH = ["Electronics", "Cables &amp; Plugs"]
META = {"asin": ASIN, "brand": "Acme", "also_buy": ["x"]}
META_2014 = repr(META | {"related": {"a": ["b"]}, "categories": [["x"], PATH], "price": 1299.5})
META_2018 = json.dumps(META | {"category": PATH, "price": "$1,299.50"}) + "\n"
META_2023 = json.dumps({"categories": PATH, "store": "Acme", "price": 1299.5, "parent_asin": ASIN})
FILM = {"category": "Action", "genres": ["Action", "Western"], "year": 1999}
VIEWER = {"age": 25, "gender": "F", "occupation": "4"}
KUAIRAND = "user_id,video_id,date,hourmin,time_ms,is_click\n"

# The files, then the user and the item of the first event with their attributes.
LAYOUTS = {
    "amazon 2014": (
        {"reviews_X_5.json.gz": REVIEWS, "meta_X.json.gz": META_2014},
        (USER, {}, ASIN, CABLE),
    ),
    "amazon 2018": ({"X_5.json": REVIEWS, "meta_X.json": META_2018 * 2}, (USER, {}, ASIN, CABLE)),
    "amazon 2023": (
        {
            "X.jsonl": json.dumps(REVIEW_2023 | {"verified_purchase": True}),
            "meta_X.jsonl": META_2023,
        },
        (USER, {}, ASIN, CABLE),
    ),
    "amazon 2014 ratings": ({"ratings_X.csv": f"{USER},{ASIN},5.0,{T0}\n"}, (USER, {}, ASIN, {})),
    "amazon 2018 ratings": (
        {"X.csv": f"{ASIN},{USER},5.0,{T0}\n", "meta_X.json": META_2018},
        (USER, {}, ASIN, CABLE),
    ),
    "movielens 100k": (
        {
            "u.data": f"1\t2\t5\t{T0}\n",
            "u1.base": "9\t9\t5\t9\n",
            "u.user": "1|25|F|4|00000\n",
            "u.item": f"2|Été (1999)|||url|0|1|{'0|' * 16}1\n".encode("latin-1"),
        },
        ("1", VIEWER, "2", FILM),
    ),
    "movielens 1m": (
        {
            "ratings.dat": f"1::02::5::{T0}\n",
            "users.dat": "1::F::25::4::00000\n",
            "movies.dat": "02::One: Two (1999)::Action|Western\n",
        },
        ("1", VIEWER, "02", FILM),
    ),
    "movielens latest": (
        {
            "ratings.csv": f"userId,movieId,rating,timestamp\r\n1,2,4.5,{T0}\r\n",
            "tags.csv": "userId,movieId,tag,timestamp\n9,9,fun,9\n",
            "movies.csv": 'movieId,title,genres\n2,"One, The (1999)",Action|Western\n',
        },
        ("1", {}, "2", FILM),
    ),
    "kuairand": (
        {
            "data/log_random.csv": f"{KUAIRAND}1,2,20270101,0,{T0}000,0\n",
            "data/log_standard.csv": f"{KUAIRAND}1,2,20270101,0,{T0}000,1\n",
            "data/user_features.csv": "user_id,user_active_degree\n1,high\n",
            "data/video_features_basic.csv": 'video_id,author_id,tag\n2,5,"39,68"\n',
            "data/video_features_statistic.csv": "video_id,counts\n2,100\n",
        },
        (
            *("1", {"user_active_degree": "high"}),
            *("2", {"author_id": "5", "category": "39", "tag": ["39", "68"]}),
        ),
    ),
    "recbole": (
        {
            "x.inter": f"user_id:token\titem_id:token\ttimestamp:float\n1\t2\t{T0}.0\n",
            "x.user": "user_id:token\tage:token\n1\t25\n",
            "x.item": "item_id:token\tclass:token_seq\tsales_rank:float\n2\tWar Drama\t1\n",
        },
        ("1", {"age": "25"}, "2", {"category": "War", "class": ["War", "Drama"]}),
    ),
    "taobao": ({"UserBehavior.csv": f"1,2,3,pv,{T0}\n"}, ("1", {}, "2", {"category": "3"})),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_folder_needs_no_options(name, write, tmp_path):
    files, (user, profile, item, attributes) = LAYOUTS[name]
    for file, content in files.items():
        write(content, file)
    log = read_events(tmp_path)
    assert {row[:3] for row in rows_of(log)} == {(user, item, T0 * 10**6)}
    assert log.schema.labelled == (name == "kuairand")
    assert users_of(log) == {user: profile}
    assert items_of(log) == {item: attributes}
    more = read_more(tmp_path, log.schema)
    if name == "taobao":  # it has no side table, and in later files a row's values are dated
        assert changes_of(more, "item:category") == [(item, 0, attributes["category"])]
        assert log.schema.types == more.schema.types == ("pv",)
    else:
        assert items_of(more) == {item: attributes}


def test_kuairand_has_its_outcomes_by_default(write):
    header = KUAIRAND.replace("\n", ",is_like,long_view,play_time_ms\n")
    rows = f"1,2,20270101,0,{T0}000,1,0,1,9000\n1,3,20270101,0,{T0}000,0,0,0,40\n"
    log = read_events(write(header + rows, "log_standard.csv"))
    assert log.schema.outcomes == ("play_time_ms", "long_view", "is_like")
    assert log.marks.tolist() == [[9000, 1, 0], [40, 0, 0]]


def test_ebnerd_pages_become_impressions(write, tmp_path):
    pages = {
        "article_id": [None, 9],
        "impression_time": [datetime(2027, 1, 1)] * 2,
        "device_type": [1, 2],
        "article_ids_inview": [[5, 6], [6, 5, 7]],
        "article_ids_clicked": [[6], [5, 7]],
        "user_id": [1, 2],
    }
    articles = {"article_id": [5], "category": [3], "category_str": ["x"], "total_inviews": [9]}
    pq.write_table(pa.table(pages), write(b"", "train/behaviors.parquet"))
    pq.write_table(pa.table(articles), tmp_path / "articles.parquet")
    log = read_events(tmp_path, context=["device_type"])
    assert [(user, item, label, device) for user, item, _, label, device in rows_of(log)] == [
        ("1", "5", 0, "1"),
        ("1", "6", 1, "1"),
        ("2", "6", 0, "2"),
        ("2", "5", 1, "2"),
        ("2", "7", 1, "2"),
    ]
    assert items_of(log)["5"] == {"category": "3"}


def test_a_folder_of_two_data_sets_is_refused(write, tmp_path):
    write(f"1\t2\t5\t{T0}\n", "u.data")
    write(f"1::2::5::{T0}\n", "ratings.dat")
    with pytest.raises(InputError, match="mixes public data sets"):
        read_events(tmp_path)


def test_a_recbole_category_is_the_end_of_its_quoted_path(write, tmp_path):
    write(f"user_id:token\titem_id:token\ttimestamp:float\nu\ta\t{T0}\n", "x.inter")
    lines = [
        "item_id:token\ttitle:token\tcategories:token_seq",
        "a\t\"5 inch\t'Toys', 'Kites, Wind Spinners'",
        'b\t\t"\'Toys\', ""Kids\' Cars"""',
        "c\t\t",
    ]
    write("\n".join(lines), "x.item")
    assert items_of(read_events(tmp_path)) == {
        "a": {"category": "Kites, Wind Spinners", "categories": ["Toys", "Kites, Wind Spinners"]},
        "b": {"category": "Kids' Cars", "categories": ["Toys", "Kids' Cars"]},
        "c": {"category": None, "categories": None},
    }


def test_recbole_yelp_has_businesses_and_no_lifetime_totals(write, tmp_path):
    write(f"user_id:token\tbusiness_id:token\tdate:float\nu\ta\t{T0}\n", "x.inter")
    write("user_id:token\tfans:float\tuseful:float\telite:token\nu\t3\t4\t2019\n", "x.user")
    header = "business_id:token\tlatitude:float\tis_open:float\tcategories:token_seq"
    write(f"{header}\na\t1.5\t1\tFast Food, Bars\nb\t2\t0\tDay Spas\n", "x.item")
    log = read_events(tmp_path)
    assert users_of(log) == {"u": {}}
    assert items_of(log) == {
        "a": {"category": "Fast Food", "categories": ["Fast Food", "Bars"], "latitude": 1.5},
        "b": {"category": "Day Spas", "categories": ["Day Spas"], "latitude": 2},
    }
