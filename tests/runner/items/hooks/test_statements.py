import pytest

from taskiter_runner.items.hooks.statements import is_harmless


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*), coalesce(max(x), 0) FROM t WHERE a IN (%s, %(b)s, :c, $1, ?) AND d::text <> 'it''s @home #1'",
        '-- a note\n/* SET x */ insert into s."t" (a, b) values (1, now()) on conflict (a) do update set b = 2;',
        "INSERT OR REPLACE INTO `t` (a) SELECT a FROM u; DELETE FROM u",
        "WITH recent AS (SELECT 1) UPDATE t SET a = 1 WHERE EXISTS (SELECT 1 FROM recent)",
        "BEGIN; (SELECT 1) UNION (SELECT 2); COMMIT",
    ],
)
def test_reading_and_writing_rows_is_harmless(sql):
    assert is_harmless(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE temp.t (x)",
        "SELECT count(*) FROM t INTO @x",
        "# a note\nSET time_zone = '+07:00'",
        "SELECT @x := 1",
        "SELECT 1--@x:=1",
        "SELECT * INTO TEMP t FROM u",
        "SELECT 1; USE other",
        "SELECT 1 USE other",
        "UPDATE t SET a = 1 SET NOCOUNT ON",
        "SELECT get_lock('a', 1)",
        "INSERT INTO t VALUES (own.function(1))",
        'SELECT "set_config"(1)',
        "SELECT s.nextval FROM dual",
        "SELECT 1 /*! , get_lock('a', 1) */",
        r"SELECT '\'', get_lock('a', 1) -- '",
        "CALL tidy()",
        "BEGIN tidy; END;",
        "ATTACH 'other' AS other",
        b"SELECT 1",
    ],
)
def test_anything_else_is_not_known_to_be(sql):
    assert not is_harmless(sql)
