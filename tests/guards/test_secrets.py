import pytest

from npu_serving.core.errors import ServingError
from npu_serving.transport.access import Secrets
from npu_serving.transport.secrets import digest, digests_in_variable

ONE, TWO = "5e" * 16, "c7" * 16


def read(folder, text):
    (folder / "keys").write_text(text, "utf-8")
    return Secrets(folder / "keys").read()


def digests(*secrets):
    return {digest(each.encode()) for each in secrets}


@pytest.mark.parametrize(
    "text",
    [
        f"{ONE} #the-warehouse-scanners\n{TWO}\t# 仓库, until-next-december\n",
        f"{ONE},#the-warehouse-scanners\n{TWO},\n",
        f"# withdrawn\u2028{'a1' * 16}\n{ONE}, {TWO}",
    ],
)
def test_a_note_is_no_key(tmp_path, text):
    assert read(tmp_path, text) == digests(ONE, TWO)


@pytest.mark.parametrize(
    "key",
    [
        "JBSWYADPEHPK3PXPOTUNIZAVERQ7WOLE",
        "sk-Vb7xQ2mLp9TzR4wNc8Ye",
        "12345678-1234-4321-8765-123456789012",
        "P@ss#w0rd!and:more",
        "q+Z/" * 5 + "==",
    ],
)
def test_a_key_need_not_be_hex(tmp_path, key):
    assert read(tmp_path, key) == digests(key)


@pytest.mark.parametrize(
    "line",
    [
        *(f"li.wei@example.org,{TWO}", f"{TWO} the-warehouse-scanners", f"{TWO}\tli"),
        *(f"the-warehouse-scanners,{TWO}", "warehouse-people,0123456789abcdef"),
        *(
            "li.wei@example.org",
            "warehouse_keys_2025",
            "[warehouse-scanners]",
            "WarehouseScanners:",
        ),
        *("-" * 30, f"//{TWO}", f'"{TWO}"', f"API_KEY={TWO}", f"li:{TWO}", f"{TWO};li"),
    ],
)
def test_other_text_is_refused_by_its_line_and_is_not_shown(tmp_path, line):
    with pytest.raises(ServingError, match="but line 2 has") as refusal:
        read(tmp_path, f"{ONE}\n{line}\n")

    assert ONE not in refusal.value.message and TWO not in refusal.value.message


@pytest.mark.parametrize("text", ["{name}\n# {one}", "{name}\n{one}", "{one}\n{name}"])
@pytest.mark.parametrize(
    "name",
    [
        *("the-warehouse-scanners", "MargaretOyelaran", "johannesschwarzkopf", "PUT_YOUR_KEY_HERE"),
        *("WarehouseScanners2025", "k8s-prod-cluster-eu1", "ml-ops-ci-cd-us-west-2"),
        *("2025-01-15T10:00:00Z", "/etc/npu-serving/keys.txt", "192.168.100.200/24"),
        *("svc-http-grpc-mgmt-prod", "aws-account-123456789012", "+49-170-1234567890"),
        *("arn:aws:iam::123456789012:role/app", "OPS-123456-JIRA-987654"),
        "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx",
        "the-scanners-of-the-warehouse-no",  # As long as the key.
    ],
)
def test_a_name_on_a_line_of_its_own_is_refused(tmp_path, text, name):
    with pytest.raises(ServingError, match="reads as words"):
        read(tmp_path, text.format(name=name, one=ONE))


@pytest.mark.parametrize(
    "keys", [["my-own-long-passphrase"], ["billing-key-0123456789", "search-key-9876543210"]]
)
def test_a_file_of_passphrases_alone_is_taken(tmp_path, keys):
    assert read(tmp_path, "\n".join(["# Our keys", *keys])) == digests(*keys)


def test_a_title_above_a_passphrase_with_digits_is_refused(tmp_path):
    with pytest.raises(ServingError, match="line 1 has text that reads as words"):
        read(tmp_path, "the-warehouse-scanners\nbilling-key-0123456789")


def test_a_name_with_a_long_number_is_refused_beside_a_generated_key(tmp_path):
    with pytest.raises(ServingError, match="line 1 has text that reads as words"):
        read(tmp_path, f"liwei-13900001111\n{ONE}")


def test_a_variable_holds_keys_of_any_form_between_commas():
    keys = ONE, "my-own-long-passphrase"

    assert digests_in_variable(",".join(keys), "KEYS") == digests(*keys)
