"""Synthetic orders, formatted in the export layouts of real systems."""

import csv
import io
import json
import random
from datetime import UTC, datetime, timedelta


def generate_order_lines(order_count=60):
    """Return 1 to 3 order lines for each of `order_count` orders (15 customers, 12 products)."""
    generator = random.Random(0)
    lines = []
    for order in range(order_count):
        customer = generator.randrange(1, 16)
        time = datetime(2026, 1, 5, 9, tzinfo=UTC) + timedelta(minutes=611 * order)
        products = generator.sample(range(1, 13), generator.randint(1, 3))
        for line_number, product in enumerate(products, 1):
            row = len(lines) + 1
            lines.append(
                {
                    "row": row,
                    "order": 1000 + order,
                    "line": line_number,
                    "customer": customer,
                    "email": f"c{customer}@example.org",
                    "person": f"Ann {chr(64 + customer)}",
                    "product": product,
                    "title": f"Mug {chr(64 + product)}",
                    "category": ("Kitchen", "Gifts", "Garden")[product % 3],
                    "price": f"{product + 4}.50",
                    "quantity": generator.randint(1, 3),
                    "store": generator.randint(1, 6),
                    "time": time,
                    "later": time + timedelta(days=14, seconds=generator.randrange(9999)),
                    "epoch": int(time.timestamp()),
                    "action": generator.choice(["view", "view", "purchase"]),
                    "side": generator.choice(["Buy", "Buy", "Sell"]),
                }
            )
    return lines


def format_csv(templates, lines=None):
    """Return a CSV file of `lines` formatted by `templates`; `{time}` is in ISO 8601."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(templates)
    for line in lines or generate_order_lines():
        writer.writerow(_fill_template(template, line) for template in templates.values())
    return output.getvalue()


def format_json_lines(template):
    """Return a JSON Lines file with one copy of the nested `template` for each order line."""
    return "\n".join(json.dumps(_fill_template(template, line)) for line in generate_order_lines())


def _fill_template(template, line):
    if isinstance(template, dict):
        return {key: _fill_template(value, line) for key, value in template.items()}
    if isinstance(template, list):
        return [_fill_template(value, line) for value in template]
    return template(line) if callable(template) else template.format(**line)


def _restrict_to_first_line(template):
    return lambda line: template.format(**line) if line["line"] == 1 else ""


def _restrict_to_registered_users(template, guest_value=""):
    return lambda line: template.format(**line) if line["customer"] % 3 == 0 else guest_value


WOOCOMMERCE = {
    "Order Number": "{order}",
    "Order Status": "Completed",
    "Order Date": "{time:%F %R}",
    "Paid Date": "{later:%F %T}",
    "First Name (Billing)": "{person}",
    "Email (Billing)": "{email}",
    "Item #": "{line}",
    "SKU": "MUG-{product}",
    "Name": "{title}",
    "Quantity (- Refund)": "{quantity}",
    "Item Cost": "{price}",
}
SHOPIFY = {
    "Name": "#{order}",
    "Email": "{email}",
    "Financial Status": _restrict_to_first_line("paid"),
    "Paid at": _restrict_to_first_line("{later}"),
    "Accepts Marketing": _restrict_to_first_line("no"),
    "Created at": "{time:%F %T %z}",
    "Lineitem quantity": "{quantity}",
    "Lineitem name": "{title}",
    "Lineitem price": "{price}",
    "Lineitem sku": "MUG-{product}",
    "Billing Name": _restrict_to_first_line("{person}"),
    "Vendor": "Acme",
    "Id": _restrict_to_first_line("5{order}"),
    "Employee": "",
    "Device ID": "",
}
MAGENTO = {
    "item_id": "{row}",
    "order_id": "{order}",
    "parent_item_id": "",
    "quote_item_id": "9{row}",
    "store_id": "1",
    "created_at": "{time:%F %T}",
    "updated_at": "{later:%F %T}",
    "product_id": "{product}",
    "product_type": "simple",
    "weight": "{quantity}.{product}",
    "sku": "MUG-{product}",
    "name": "{title}",
    "qty_canceled": "0.0000",
    "qty_invoiced": "0.0000",
    "qty_ordered": "{quantity}.0000",
    "customer_id": _restrict_to_registered_users("{customer}"),
    "customer_is_guest": _restrict_to_registered_users("0", "1"),
    "customer_email": "{email}",
}
AMPLITUDE = {
    "amplitude_id": "77{customer}",
    "app": "310042",
    "client_upload_time": "{later:%F %T}",
    "device_id": "d{customer}",
    "event_id": "{line}",
    "event_properties": lambda line: json.dumps({"video_id": line["product"], "autoplay": True}),
    "event_time": "{time:%F %T}",
    "event_type": "{action}",
    "session_id": "-1",
    "user_id": "u{customer}",
    "user_properties": "{{}}",
}
MIXPANEL = {
    "event": "{action}",
    "properties": {
        "time": lambda line: line["epoch"],
        "distinct_id": "u{customer}",
        "$device_id": "d{customer}",
        "$insert_id": "i{row}",
        "mp_processing_time_ms": "{epoch}123",
        "Product ID": "{product}",
        "Product Name": "{title}",
    },
}
SEGMENT = {
    "anonymousId": "a{customer}",
    "userId": _restrict_to_registered_users("u{customer}", None),
    "messageId": "m{row}",
    "type": "track",
    "event": "{action}",
    "context": {"app": {"name": "Shop"}, "page": {"path": "/p/{product}", "title": "{title}"}},
    "properties": {"product_id": "{product}", "sku": "MUG-{product}", "category": "{category}"},
    "receivedAt": "{later}",
    "timestamp": "{time}",
}
GA4 = {
    "event_date": "{time:%Y%m%d}",
    "event_timestamp": "{epoch}000123",
    "event_name": "{action}",
    "event_bundle_sequence_id": "{line}",
    "user_id": lambda line: None,
    "user_pseudo_id": "1{customer}.17",
    "stream_id": "2100450278",
    "device": {"category": lambda line: ("mobile", "desktop")[line["customer"] % 2]},
    "items": [{"item_id": "{product}", "item_name": "{title}", "item_category": "{category}"}],
}
STRIPE = {
    "id": "ch_{row}",
    "Created date (UTC)": "{time:%F %T}",
    "Amount": "{price}",
    "Captured": "true",
    "Description": "{title}",
    "Status": "Paid",
    "Card ID": "pm_{customer}",
    "Customer ID": "cus_{customer}",
    "Customer Description": "{person}",
    "Customer Email": "{email}",
    "Invoice ID": "in_{order}",
}
SQUARE = {
    "Date": "{time:%F}",
    "Time": "{time:%T}",
    "Time Zone": "UTC",
    "Category": "{category}",
    "Item": "{title}",
    "Qty": "{quantity}.0",
    "Price Point Name": "Regular",
    "SKU": "",
    "Gross Sales": "${price}",
    "Transaction ID": "T{order}",
    "Device Name": "Till {store}",
    "Event Type": "Payment",
    "Customer ID": "C{customer}",
    "Customer Name": "{person}",
}
LIBRARY_LOANS = {
    "Loan ID": "{row}",
    "Patron Barcode": "2100{customer}",
    "Staff Email": "desk{store}@example.org",
    "Item Barcode": "3100{product}",
    "Title": "{title}",
    "Due Date": "{later:%F %T}",
    "Checkout Date": "{time:%F}",
    "Status": lambda line: ("Returned", "Loan")[line["row"] % 2],
}
BROKER = {
    "customerID": "C{customer}",
    "ISIN": "GRF{product:09}",
    "transactionID": "{row}",
    "transactionType": "{side}",
    "timestamp": "{time:%F}",
    "totalValue": "{price}",
    "units": "{quantity}",
    "marketID": "XATH",
}
REES46 = {
    "event_time": "{time:%F %T} UTC",
    "event_type": "{action}",
    "product_id": "{product}",
    "category_id": lambda line: len(line["category"]),
    "category_code": "home.{category}",
    "user_id": "{customer}",
    "user_session": "s{order}",
}
