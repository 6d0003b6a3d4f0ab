from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd
import pytest

import voxelgram as vg
from voxelgram.cohort.ids import match_ids

CLEAN = "participant_id,Age,DX\n0010001,9.5,ADHD\n0010002,-999,control\n0010003,11.25,ADHD\n"


def opened(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return vg.open_cohort(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n00", '\n"7",00').replace(",", " ").replace("participant_id", '"ID"'),
        CLEAN.replace("-999", "N/A"),
        "Study X,exported,\n" + CLEAN,
        "# exported, by id, today\n# " + CLEAN,
        "Phenotypes, as of May\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("-999", "n/a"),
        CLEAN.replace("-999", "Pending"),
        CLEAN.replace("-999", ""),
        CLEAN.replace("11.25,ADHD", "11.25,adhd "),
        CLEAN + "0010003,11.25,ADHD\n",
        '"",' + CLEAN.replace("\n00", '\n"7",00'),
    ],
)
def test_tables_as_people_save_them_read_alike(tmp_path, text):
    table = opened(tmp_path, text)
    assert list(table["subject"].values) == ["0010001", "0010002", "0010003"]
    np.testing.assert_array_equal(table["Age"], [9.5, np.nan, 11.25])
    assert list(table["DX"].values) == ["ADHD", "control", "ADHD"]


def test_a_workbook_reads_like_text(tmp_path):
    frame = pd.DataFrame({"Subject": ["01", "02"], "Age": [9.5, None]})
    frame.to_excel(tmp_path / "table.xlsx", index=False)
    table = vg.open_cohort(tmp_path / "table.xlsx")
    assert list(table["subject"].values) == ["01", "02"]
    np.testing.assert_array_equal(table["Age"], [9.5, np.nan])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "0010003,12,ADHD\n", "conflicting rows for 0010003"),
        (CLEAN + "0010004,12\n", "this row has 2"),
        (CLEAN + "0010004,12,5,ADHD\n", "this row has 4"),
        (CLEAN + ",12,ADHD\n", "has no 'participant_id'"),
        (CLEAN.replace("DX", "Age"), "two columns called Age"),
        (CLEAN.replace("control", "contrôle").encode("latin-1"), "not a UTF-8"),
        ("a,b\n1,2\n1,3\n", "--id-column"),
        ("age,dx\n21,a\n22,b\n", "--id-column"),
        (CLEAN + "Total,20.75,\n", "not a subject"),
        ("", "a header and at least one row"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(vg.VoxelgramError, match=message):
        opened(tmp_path, text)


def test_row_names_are_the_ids_unless_they_may_be_row_numbers(tmp_path):
    frame = pd.DataFrame({"age": [22, 21]}, index=[21, 22])
    for table, options in (
        (frame, {"id_column": "row names"}),
        (frame.set_axis(["021", "022"]), {}),
        (frame.set_axis(["sub-21", "sub-22"]), {}),
        (pd.DataFrame({"MRI_ID": ["sub-21", "sub-22"], "age": [22, 21]}, index=[22, 21]), {}),
    ):
        for own in (opened(tmp_path, table.to_csv(), **options), vg.open_cohort(table, **options)):
            assert [name[-2:] for name in own["subject"].values] == ["21", "22"]
            assert list(own["age"].values) == [22, 21]
    with pytest.raises(vg.VoxelgramError, match="--id-column: 'row names', 'age'"):
        vg.open_cohort(frame)


def test_the_unread_sheets_of_a_workbook_are_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "sites.xlsx") as book:
        for site in ("KKI", "NYU"):
            pd.DataFrame({"id": [site], "age": [9]}).to_excel(book, sheet_name=site, index=False)
    with pytest.warns(UserWarning, match="and not NYU"):
        assert list(vg.open_cohort(tmp_path / "sites.xlsx")["subject"].values) == ["KKI"]


def test_a_comma_that_may_group_thousands_is_not_guessed(tmp_path):
    table = opened(tmp_path, "id\tvolume\n1\t1,234\n2\t12,500\n")
    assert list(table["volume"].values) == ["1,234", "12,500"]


def test_a_misspelt_column_gets_the_nearest_name(tmp_path):
    with pytest.raises(vg.VoxelgramError, match="Nearest: 'participant_id'"):
        opened(tmp_path, CLEAN, id_column="participant")


def test_ids_match_across_prefixes_and_zeros_only_where_unambiguous():
    assert match_ids(["sub-0010001", "sub-x"], ["10001", "7"]) == {"sub-0010001": "10001"}
    assert match_ids(["sub-01", "sub-1"], ["01", "1"]) == {"sub-01": "01", "sub-1": "1"}
    with pytest.raises(vg.VoxelgramError, match="could be any of 01, 1"):
        match_ids(["001"], ["01", "1"])
    with pytest.raises(vg.VoxelgramError, match="all match 1"):
        match_ids(["01", "001"], ["1"])


def test_tables_of_several_sites_are_stacked(tmp_path):
    (tmp_path / "KKI.csv").write_text("ScanDir ID,Verbal IQ,DX\n1,99.5,ADHD\n2,-999,control\n")
    (tmp_path / "NYU.csv").write_text("ID;dx;verbal_iq;hand\n3;adhd;101,5;L\n4;ADHD;80;R\n")
    for source in (tmp_path / "*.csv", sorted(tmp_path.iterdir())):
        table = vg.open_cohort(source)
        np.testing.assert_array_equal(table["Verbal IQ"], [99.5, np.nan, 101.5, 80])
        assert list(table["DX"].values) == ["ADHD", "control", "ADHD", "ADHD"]
        assert list(table["table_file"].values) == ["KKI", "KKI", "NYU", "NYU"]
        assert list(table["hand"].isnull().values) == [True, True, False, False]
    (tmp_path / "OHSU.csv").write_text("ID,DX\n3,control\n")
    with pytest.raises(vg.VoxelgramError, match=r"conflicting rows for 3 \(in NYU, OHSU\)"):
        vg.open_cohort(tmp_path / "*.csv")
    (tmp_path / "OHSU.csv").write_text("ID,DX\n5,control,x\n")
    with pytest.raises(vg.VoxelgramError, match=r"In .*OHSU\.csv"):
        vg.open_cohort(tmp_path / "*.csv")


def test_a_workbook_is_measured_unpacked(tmp_path):
    with ZipFile(tmp_path / "table.xlsx", "w", ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("xl/worksheets/sheet1.xml", bytes(201 * 2**20))
    with pytest.raises(vg.VoxelgramError, match="over the limit"):
        vg.open_cohort(tmp_path / "table.xlsx")


def test_every_real_table_opens_with_all_its_rows(real_data):
    for path in [*(real_data / "tables").glob("*.tsv"), *(real_data / "adhd200").glob("*.csv")]:
        rows = [line for line in path.read_text().splitlines()[1:] if line.strip(",\t ")]
        assert vg.open_cohort(path).sizes["subject"] == len(rows), path.name
